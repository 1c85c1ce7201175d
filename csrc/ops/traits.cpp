#include "ops/traits.h"

namespace jitquant {
namespace {

using TraitTable = std::set<std::pair<Symbol, Trait>>;

TraitTable buildTraits() {
  TraitTable table;
  const auto rows = [&](Trait trait, std::initializer_list<const char*> names) {
    for (const char* name : names) table.emplace(Symbol::aten(name), trait);
  };
  // clang-format off
  rows(Trait::Activation,
       {"relu", "relu_", "gelu", "gelu_", "silu", "silu_", "mish", "mish_", "sigmoid", "sigmoid_", "tanh", "tanh_",
        "hardswish", "hardswish_", "leaky_relu", "leaky_relu_", "elu", "elu_"});
  rows(Trait::Pointwise,
       {"add", "add_", "sub", "sub_", "mul", "mul_", "div", "div_", "neg", "neg_", "pow", "pow_", "erf", "erf_", "tanh",
        "tanh_", "sigmoid", "sigmoid_", "silu", "silu_", "gelu", "gelu_", "hardswish", "hardswish_", "relu6", "relu6_",
        "clamp", "clamp_", "hardtanh", "hardtanh_", "hardsigmoid", "hardsigmoid_"});
  rows(Trait::MagnifiesError,
       {"softmax", "log_softmax", "_softmax", "logsumexp", "log", "log_", "log2", "log10", "logit", "sqrt", "sqrt_",
        "rsqrt", "rsqrt_", "reciprocal", "scaled_dot_product_attention"});
  rows(Trait::PassesError,
       {"to", "type_as", "div", "div_", "sub", "rsub", "neg", "masked_fill", "masked_fill_", "where", "expand"});
  rows(Trait::Divides, {"div", "div_", "true_divide"});
  rows(Trait::ReadsStrides, {"as_strided", "as_strided_", "stride", "view_as_complex"});
  rows(Trait::MayBeView, {"view", "view_as", "reshape", "reshape_as", "flatten", "contiguous"});
  rows(Trait::NeedsStrides, {"view", "view_as"});
  rows(Trait::PassesStrides,
       {"view", "reshape", "flatten", "unflatten", "transpose", "permute", "unsqueeze", "squeeze", "slice", "narrow",
        "select", "expand", "mul", "div", "add", "sub", "neg", "cat", "scaled_dot_product_attention"});
  rows(Trait::ForgetsStrides, {"contiguous", "linear", "matmul", "bmm", "layer_norm"});
  rows(Trait::RearrangesDims, {"unsqueeze", "unsqueeze_", "permute", "transpose", "reshape", "view", "unflatten"});
  rows(Trait::KeepsRank, {"layer_norm", "gelu", "relu", "dropout", "contiguous", "dequantize", "quantize_per_tensor"});
  rows(Trait::ReadsList, {"cat", "concat", "concatenate", "stack", "len", "__getitem__"});
  rows(Trait::Reshapes, {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "detach"});
  rows(Trait::Selects,
       {"nonzero", "nonzero_numpy", "argwhere", "masked_select", "topk", "sort", "argsort", "unique_consecutive",
        "_unique", "_unique2", "unique_dim"});
  rows(Trait::KeepsScores,
       {"to", "type_as", "clone", "slice", "select", "narrow", "index", "dropout", "mul", "mul_", "div", "div_",
        "masked_fill", "masked_fill_", "mean", "adaptive_avg_pool2d", "upsample_bilinear2d", "upsample_nearest2d"});
  // clang-format on
  table.insert({{prim::ListConstruct, Trait::PassesStrides},
                {prim::dtype, Trait::ForgetsStrides},
                {prim::device, Trait::ForgetsStrides},
                {prim::ListUnpack, Trait::ReadsList}});
  return table;
}

}  // namespace

bool codeSeesLayout(Graph& graph, const Aliasing& aliasing) {
  return std::ranges::any_of(allNodes(graph), [&](Node* node) {
    return hasTrait(node, Trait::ReadsStrides) ||
           (hasTrait(node, Trait::MayBeView) && aliasing.isPinned(node->output()));
  });
}

bool hasTrait(const Node* node, Trait trait) {
  static const TraitTable table = buildTraits();
  return table.contains({node->kind(), trait});
}

}  // namespace jitquant
