#include "backend/torch/after_kernels.h"

#include "analysis/aliasing.h"
#include "ir/marks.h"
#include "ops/table.h"
#include "ops/traits.h"

namespace jitquant {
namespace {

bool isActivation(Node* node) {
  return hasTrait(node, Trait::Activation) && isTensor(node->input(0)) && !argument(node, "out");
}

bool isChannelScaling(Node* node) {
  return is(node, "aten::mul") && isMarkedChannelScaling(node);
}

bool isConv1d(const Node* node) {
  return isAnyOf(node, {"quantized::conv1d", "quantized::conv1d_relu"});
}

// Checks of its shape and padding may stand before the kernel.
bool goesToConv1d(Value* value) {
  return std::ranges::all_of(value->uses(), [](const Use& use) {
    if (Value* output = branchOutputOf(use)) return goesToConv1d(output);
    if (isAnyOf(use.user, {"aten::unsqueeze", "aten::transpose", "aten::int_repr", "aten::constant_pad_nd",
                           "aten::_make_per_tensor_quantized_tensor"}))
      return goesToConv1d(use.user->output());
    return isConv1d(use.user) || hasRule(use.user, Rule::Metadata);
  });
}

bool putsChannelsLast(Node* node, StaticValues& statics) {
  if (is(node, "aten::permute")) return statics.ints(node->input(1)) == std::vector<int64_t>{0, 2, 1};
  if (!is(node, "aten::transpose")) return false;
  const auto first = statics.ints(node->input(1)), second = statics.ints(node->input(2));
  return first && second && (first->front() + 3) % 3 + (second->front() + 3) % 3 == 3;
}

// Whether a kernel made the value's memory for one reader in `block` alone.
bool isFresh(Value* value, Block* block, const BatchChecks& checks) {
  if (!soleUser(value)) return false;
  Node* node = checks.beforeRemoval(value)->node();
  if (node->owningBlock() != block) return false;
  if (isActivation(node) || isMarkedChannelScaling(node))
    return !isInPlace(node) || isFresh(node->input(0), block, checks);
  if (isAnyOf(node, {"aten::contiguous", "aten::transpose", "aten::view"}))
    return isFresh(node->input(0), block, checks);
  if (!is(node, "aten::dequantize")) return is(node, "quantized::linear_dynamic");
  // Given a float tensor, dequantize returns it as it is.
  const std::string_view source = checks.beforeRemoval(node->input())->node()->kind().toQualString();
  return source.starts_with("quantized::conv") || source.starts_with("quantized::add");
}

}  // namespace

// Views are protected already, since the graph has an int8 convolution.
void keepChannelsLast(Graph& graph, const BatchChecks& checks, StaticValues& statics) {
  const Aliasing aliasing(graph);
  for (Node* node : allNodes(graph)) {
    if (!is(node, "aten::dequantize") || !isConv1d(checks.beforeRemoval(node->input())->node())) continue;
    Value* last = node->output();
    Node* user = soleUser(last);
    for (; user && isActivation(user); user = soleUser(last)) last = user->output();
    if (!user || aliasing.isPinned(last)) continue;
    if (is(user, "aten::quantize_per_tensor") && goesToConv1d(user->output())) {
      last = user->output();
    } else if (!putsChannelsLast(user, statics)) {
      continue;
    }
    node->replaceInput(0, Builder::before(node).call("aten::transpose", {node->input(), -2, -1}));
    interpose(last, [&] { return Builder::after(last->node()).call("aten::transpose", {last, -2, -1}); });
  }
}

void poolChannelsLast(Graph& graph) {
  for (Node* node : allNodes(graph)) {
    if (!is(node, "aten::adaptive_avg_pool2d") || node->inputs().size() != 2) continue;
    Node* source = node->input(0)->node();
    if (isActivation(source)) source = source->input(0)->node();
    if (is(source, "aten::dequantize")) changeKind(node, "aten::_adaptive_avg_pool2d");
  }
}

void activateInPlace(Graph& graph, const BatchChecks& checks) {
  for (Node* node : allNodes(graph)) {
    if (((isActivation(node) && !isInPlace(node)) || isChannelScaling(node)) &&
        isFresh(node->input(0), node->owningBlock(), checks))
      changeKind(node, functionalName(node) + "_");
  }
}

}  // namespace jitquant
