#include "ops/table.h"

#include "ops/guards.h"

namespace jitquant {
namespace {

using Schemas = std::initializer_list<std::string_view>;

std::vector<Op> buildTable() {
  using enum Rule;
  using enum Family;
  std::vector<Op> table;
  const auto rows = [&](Schemas schemas, Op row) {
    for (std::string_view schema : schemas) {
      row.schema = schema;
      table.push_back(row);
    }
  };

  // clang-format off
  rows({"aten::linear"}, {.rule = Weighted, .family = Linear, .guard = guardLinear, .weights = {1}, .fusesClamp = true});
  rows({"aten::conv1d", "aten::conv2d", "aten::conv3d", "aten::conv1d.padding", "aten::conv2d.padding",
        "aten::conv3d.padding", "aten::conv_transpose1d", "aten::conv_transpose2d.input",
        "aten::conv_transpose3d.input", "aten::convolution", "aten::_convolution", "aten::_convolution.deprecated",
        "aten::_convolution_mode"},
       {.rule = Weighted, .family = Family::Conv, .guard = guardConv, .weights = {1}, .fusesClamp = true});
  rows({"aten::lstm.input", "aten::gru.input"},
       {.rule = Weighted, .family = Recurrent, .guard = guardRecurrent, .weights = {2}});
  rows({"aten::lstm.data", "aten::gru.data"},
       {.rule = Weighted, .family = Recurrent, .guard = guardRecurrent, .weights = {3}});
  rows({"aten::lstm_cell", "aten::gru_cell", "aten::rnn_tanh_cell", "aten::rnn_relu_cell"},
       {.rule = Weighted, .family = Cell, .guard = guardCell, .weights = {2, 3}});
  rows({"aten::embedding"},
       {.rule = Weighted, .family = Embedding, .guard = guardEmbedding, .inputs = {}, .weights = {0}});
  rows({"aten::embedding_bag", "aten::embedding_bag.padding_idx"},
       {.rule = Weighted, .family = Bag, .guard = guardBag, .inputs = {}, .weights = {0}});

  rows({"aten::add.Tensor"}, {.rule = Observed, .guard = guardAlpha, .inputs = {0, 1}, .fusesClamp = true});
  rows({"aten::mul.Tensor"}, {.rule = Observed, .inputs = {0, 1}, .fusesClamp = true});
  rows({"aten::cat", "aten::concat", "aten::concatenate"}, {.rule = Observed, .family = Concat});
  rows({"aten::batch_norm"}, {.rule = Observed, .family = BatchNorm, .guard = guardBatchNorm, .fusesClamp = true});
  rows({"aten::layer_norm", "aten::group_norm"}, {.rule = Observed});
  rows({"aten::instance_norm"}, {.rule = Observed, .guard = guardInstanceNorm});
  rows({"aten::hardswish", "aten::elu"}, {.rule = Observed});

  rows({"aten::add.Scalar"}, {.rule = Scalar, .guard = guardAlpha, .fusesClamp = true});
  rows({"aten::mul.Scalar"}, {.rule = Scalar, .fusesClamp = true});

  rows({"aten::max_pool1d"}, {.rule = Exact, .family = Pool, .spatialDims = 1});
  rows({"aten::max_pool2d"}, {.rule = Exact, .family = Pool, .spatialDims = 2});
  rows({"aten::max_pool3d"}, {.rule = Exact, .family = Pool, .spatialDims = 3});
  rows({"aten::dropout", "aten::feature_dropout"}, {.rule = Exact, .family = Dropout, .guard = guardDropout});
  rows({"aten::max", "aten::min", "aten::max.dim", "aten::min.dim", "aten::sort", "aten::relu",
        "aten::flatten.using_ints", "aten::reshape", "aten::resize", "aten::view", "aten::transpose.int",
        "aten::permute", "aten::contiguous", "aten::squeeze", "aten::squeeze.dim", "aten::squeeze.dims",
        "aten::unsqueeze", "aten::detach", "aten::chunk", "aten::repeat", "aten::repeat_interleave.self_int",
        "aten::repeat_interleave.self_Tensor", "aten::stack", "aten::__getitem__.t", "prim::ListUnpack"},
       {.rule = Exact});
  rows({"prim::ListConstruct"}, {.rule = Exact, .inputs = {}});
  rows({"aten::add.t"}, {.rule = Exact, .inputs = {0, 1}});
  rows({"aten::slice.Tensor", "aten::select.int", "aten::narrow", "aten::t", "aten::split.Tensor",
        "aten::split_with_sizes", "aten::split.sizes", "aten::split", "aten::unflatten.int", "aten::pixel_shuffle",
        "aten::pixel_unshuffle"},
       {.rule = Exact});
  rows({"aten::pad", "aten::constant_pad_nd"}, {.rule = Exact, .family = Pad, .guard = guardPad});

  rows({"aten::avg_pool1d"}, {.rule = Inherit, .family = Pool, .keepsPrecision = true, .spatialDims = 1});
  rows({"aten::avg_pool2d"},
       {.rule = Inherit, .family = Pool, .guard = guardDivisor, .keepsPrecision = true, .spatialDims = 2});
  rows({"aten::avg_pool3d"},
       {.rule = Inherit, .family = Pool, .guard = guardDivisor, .keepsPrecision = true, .spatialDims = 3});
  rows({"aten::adaptive_avg_pool1d"}, {.rule = Inherit, .family = Pool, .spatialDims = 1});
  rows({"aten::adaptive_avg_pool2d"}, {.rule = Inherit, .family = Pool, .spatialDims = 2});
  rows({"aten::adaptive_avg_pool3d"}, {.rule = Inherit, .family = Pool, .spatialDims = 3});
  rows({"aten::mean", "aten::mean.dim"}, {.rule = Inherit, .guard = guardMean});
  rows({"aten::upsample_nearest2d", "aten::upsample_nearest2d.vec", "aten::upsample_bilinear2d",
        "aten::upsample_bilinear2d.vec"},
       {.rule = Inherit, .family = Upsample, .keepsPrecision = true, .spatialDims = 2});
  rows({"aten::upsample_nearest3d", "aten::upsample_nearest3d.vec"},
       {.rule = Inherit, .family = Upsample, .keepsPrecision = true, .spatialDims = 3});
  rows({"aten::upsample_nearest1d", "aten::upsample_nearest1d.vec", "aten::upsample_linear1d",
        "aten::upsample_linear1d.vec"},
       {.rule = Inherit, .family = Upsample, .spatialDims = 1});
  rows({"aten::clamp", "aten::relu6", "aten::hardtanh"}, {.rule = Inherit, .family = Clamp});
  rows({"aten::leaky_relu"}, {.rule = Inherit, .guard = guardSlope, .keepsPrecision = true});

  rows({"aten::hardsigmoid", "aten::sigmoid"}, {.rule = Fixed, .scale = 1.0 / 256});
  rows({"aten::tanh"}, {.rule = Fixed, .scale = 2.0 / 256, .zeroPoint = 128});

  rows({"aten::size", "aten::size.int", "aten::dim", "aten::len.Tensor", "aten::len.t", "aten::numel"},
       {.rule = Metadata});
  rows({"aten::empty_like", "aten::zeros_like", "aten::ones_like", "aten::full_like", "aten::rand_like",
        "aten::randn_like", "aten::randint_like", "aten::randint_like.low_dtype", "aten::new_empty",
        "aten::new_zeros", "aten::new_ones", "aten::new_full", "prim::dtype", "prim::device"},
       {.rule = Like});
  // clang-format on
  return table;
}

// The tracer records a Python number as a tensor without dimensions.
bool isTracedNumber(Value* value) {
  const Node* node = value->node();
  return node->kind() == prim::Constant && isTensor(value) && node->hasAttribute(attr::value) &&
         node->t(attr::value).dim() == 0;
}

}  // namespace

const std::vector<Op>& opTable() {
  static const std::vector<Op> table = buildTable();
  return table;
}

std::string_view nameOf(Rule rule) {
  constexpr std::array kNames{"weighted", "observed", "scalar",   "exact",
                              "inherit",  "fixed",    "metadata", "like"};
  return kNames.at(static_cast<size_t>(rule));
}

const Op* opOf(Node* node) {
  static const auto rows = [] {
    std::unordered_map<std::string_view, const Op*> index;
    for (const Op& op : opTable()) index.emplace(op.schema, &op);
    return index;
  }();
  std::string key = functionalName(node);
  if (node->kind().is_aten()) {
    const c10::FunctionSchema* schema = node->maybeSchema();
    if (!schema) return nullptr;
    std::string overload = schema->overload_name();
    if (overload == "t" && isInPlace(node)) return nullptr;  // a list that changes
    if ((key == "aten::add" || key == "aten::mul") && overload == "Tensor" &&
        isTracedNumber(node->input(1))) {
      overload = "Scalar";
    }
    if (!overload.empty()) key += "." + overload;
  }
  const auto found = rows.find(key);
  return found == rows.end() ? nullptr : found->second;
}

bool hasRule(Node* node, Rule rule) {
  const Op* op = opOf(node);
  return op && op->rule == rule;
}

bool hasFamily(Node* node, Family family) {
  const Op* op = opOf(node);
  return op && op->family == family;
}

Reason guardOf(Node* node, StaticValues& statics) {
  const Op* op = opOf(node);
  return op && op->guard ? op->guard(node, statics) : std::nullopt;
}

std::vector<Use> weightUses(Node* node) {
  const Op* op = opOf(node);
  std::vector<Use> uses;
  if (!op) return uses;
  if (op->family != Family::Recurrent) {
    for (size_t index : op->weights) uses.emplace_back(node, index);
    return uses;
  }
  // Each layer and direction lists its two weights, then its two biases if it has any.
  Node* list = node->input(op->weights[0])->node();
  const size_t group = torch::jit::constant_as<bool>(argument(node, "has_biases")) == true ? 4 : 2;
  for (size_t i = 0; list->kind() == prim::ListConstruct && i < list->inputs().size(); ++i) {
    if (i % group < 2) uses.emplace_back(list, i);
  }
  return uses;
}

bool isWeightUse(const Use& use) {
  const Op* op = opOf(use.user);
  return op && std::ranges::count(op->weights, use.offset) > 0;
}

bool isActivationUse(const Use& use) {
  const Op* op = opOf(use.user);
  if (!op) return false;
  return std::ranges::count(op->inputs, use.offset) > 0 || use.user->kind() == prim::ListConstruct;
}

std::vector<Use> activationUses(Node* node) {
  std::vector<Use> uses;
  for (size_t index : opOf(node)->inputs) {
    Node* list = node->input(index)->node();
    if (isTensor(node->input(index))) {
      uses.emplace_back(node, index);
    } else if (list->kind() == prim::ListConstruct && soleUser(list->output())) {
      for (size_t i = 0; i < list->inputs().size(); ++i) uses.emplace_back(list, i);
    }
  }
  return uses;
}

Node* soleDataUser(Value* value) {
  Node* found = nullptr;
  for (const Use& use : value->uses()) {
    if (hasRule(use.user, Rule::Metadata)) continue;
    if (found || use.offset != 0 || use.user->owningBlock() != value->node()->owningBlock()) return nullptr;
    found = use.user;
  }
  return found;
}

}  // namespace jitquant
