#include "ir/builder.h"
#include "ir/marks.h"
#include "ops/shape_rules.h"
#include "transforms/canonical/canonicalize.h"
#include "transforms/encoder_padding.h"
#include "transforms/layouts.h"

namespace jitquant {
namespace {

constexpr const char* kAttention = R"(
def f(query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, in_weight: Tensor, in_bias: Tensor,
      out_weight: Tensor, out_bias: Tensor, mask: Optional[Tensor], need_weights: bool, average: bool,
      mask_type: Optional[int]) -> Tuple[Tensor, Tensor]:
    shape = [heads, width // heads]
    q = torch.linear(query, in_weight[:width], in_bias[:width]).unflatten(2, shape).transpose(1, 2)
    k = torch.linear(key, in_weight[width:2 * width], in_bias[width:2 * width]).unflatten(2, shape).transpose(1, 2)
    v = torch.linear(value, in_weight[2 * width:], in_bias[2 * width:]).unflatten(2, shape).transpose(1, 2)
    scores = torch.div(torch.matmul(q, k.transpose(2, 3)), float(width // heads) ** 0.5)
    if mask is not None:
        hidden = mask != 0
        if mask_type is not None:
            if mask_type == 1 and mask.dim() == 2:
                hidden = hidden.unsqueeze(1).unsqueeze(1)
        scores = scores.masked_fill(hidden, float("-inf"))
    weights = scores.softmax(-1)
    result = torch.linear(torch.matmul(weights, v).transpose(1, 2).flatten(2), out_weight, out_bias)
    if average:
        weights = weights.mean(1)
    return result, weights
)";

constexpr const char* kEncoderLayer = R"(
def f(x: Tensor, width: int, heads: int, in_weight: Tensor, in_bias: Tensor, out_weight: Tensor, out_bias: Tensor,
      gelu: bool, norm_first: bool, eps: float, gain1: Tensor, shift1: Tensor, gain2: Tensor, shift2: Tensor,
      weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor, mask: Optional[Tensor],
      mask_type: Optional[int]) -> Tensor:
    h = torch.layer_norm(x, [width], gain1, shift1, eps) if norm_first else x
    h, _ = torch._native_multi_head_attention(h, h, h, width, heads, in_weight, in_bias, out_weight, out_bias,
                                              mask, False, False, mask_type)
    x = x + h
    if not norm_first:
        x = torch.layer_norm(x, [width], gain1, shift1, eps)
    h = torch.layer_norm(x, [width], gain2, shift2, eps) if norm_first else x
    h = torch.linear(h, weight1, bias1)
    x = x + torch.linear(torch.gelu(h) if gelu else torch.relu(h), weight2, bias2)
    return x if norm_first else torch.layer_norm(x, [width], gain2, shift2, eps)
)";

bool decompose(Graph& graph, std::string_view kind, const char* source) {
  bool found = false;
  for (Node* node : allNodes(graph)) {
    if (!is(node, kind)) continue;
    Builder builder = Builder::before(node);
    Value* result = builder.script(source, {node->inputs().begin(), node->inputs().end()});
    for (Value* output : node->outputs()) {
      output->replaceAllUsesWith(isTensor(result) ? result : result->node()->input(output->offset()));
    }
    node->destroy();
    found = true;
  }
  return found;
}

// A size as a constant multiple of another value.
std::pair<Value*, double> asMultiple(Value* size, StaticValues& statics) {
  Node* node = size->node();
  if (isAnyOf(node, {"aten::Int", "prim::NumToTensor"})) return asMultiple(node->input(), statics);
  const auto factor = is(node, "aten::mul") ? statics.number(node->input(1)) : std::nullopt;
  if (!factor) return {size, 1};
  const auto [base, inner] = asMultiple(node->input(0), statics);
  return {base, inner * *factor};
}

void resolveSplit(Node* split, StaticValues& statics) {
  Node* list = split->input(1)->node();
  if (list->kind() != prim::ListConstruct || statics.isStatic(list->output())) return;
  const auto whole = statics.tensor(split->input(0));
  if (!whole || whole->dim() == 0 || statics.number(split->input(2)) != 0) return;
  std::set<Value*> bases;
  std::vector<double> factors;
  for (Value* size : list->inputs()) {
    const auto [base, factor] = asMultiple(size, statics);
    bases.insert(base);
    factors.push_back(factor);
  }
  const double total = std::reduce(factors.begin(), factors.end());
  if (bases.size() != 1 || total <= 0) return;
  std::vector<int64_t> sizes;
  for (double factor : factors)
    sizes.push_back(std::llround(factor * static_cast<double>(whole->size(0)) / total));
  split->replaceInput(1, Builder::before(split).constant(sizes));
}

}  // namespace

void resolveWeightSplits(Graph& graph, StaticValues& statics) {
  for (Node* node : allNodes(graph)) {
    if (isAnyOf(node, {"aten::split_with_sizes", "aten::split"})) resolveSplit(node, statics);
  }
}

void keepAttentionContiguous(Graph& graph, const Module& root) {
  const auto isInAttention = [&](Node* node) {
    const auto module = findSubmodule(root, pathOf(node));
    const auto isBatchFirst = module ? module->type()->findConstant("batch_first") : std::nullopt;
    return isBatchFirst && isBatchFirst->isBool() && isBatchFirst->toBool() && module->hasattr("out_proj");
  };
  const std::vector<Value*> followers =
      followersOf(graph, [&](Node* node) { return is(node, "aten::transpose") && isInAttention(node); });
  if (followers.empty()) return;
  const Aliasing aliasing(graph);
  std::vector<Node*> views;
  for (Value* value : followers) {
    handOutContiguous(value, aliasing);
    Node* node = value->node();
    if (is(node, "aten::view") && keepsDtype(node) && !aliasing.isPinned(value) && !isInAttention(node))
      views.push_back(node);
  }
  for (Node* view : views) changeKind(view, "aten::reshape");
}

bool decomposeAttention(Graph& graph) {
  constexpr int kNestedGeneration = 2;
  const std::vector<Node*> before = allNodes(graph);
  std::unordered_set<size_t> old;
  for (Node* node : before) {
    if (!node->outputs().empty()) old.insert(node->output(0)->unique());
  }
  const bool wasNested = replaceNestedTensors(graph);
  decompose(graph, "aten::_transformer_encoder_layer_fwd", kEncoderLayer);
  const bool found = decompose(graph, "aten::_native_multi_head_attention", kAttention);
  for (Node* node : wasNested ? allNodes(graph) : std::vector<Node*>()) {
    if (node->kind().is_aten() && node->outputs().size() == 1 && !old.contains(node->output()->unique()))
      markGeneration(node->output(), kNestedGeneration);
  }
  return found || wasNested;
}

}  // namespace jitquant
