// The float activations that follow int8 kernels.
#include "tune/tune.h"

namespace jitquant {
namespace {

// Each has an in-place twin.
bool isActivation(const Node* node) {
  return isAnyOf(node, {"aten::relu", "aten::gelu", "aten::silu", "aten::mish", "aten::sigmoid", "aten::tanh",
                        "aten::hardswish", "aten::leaky_relu", "aten::elu"}) &&
         isTensor(node->input(0)) && !node->schema().is_mutable();
}

bool isConv1d(const Node* node) {
  return isAnyOf(node, {"quantized::conv1d", "quantized::conv1d_relu"});
}

// A check for the batch dimension may stand between a kernel and its neighbours.
bool comesFromConv1d(Value* value) {
  Node* node = value->node();
  return isConv1d(node->kind() == prim::If ? node->blocks()[1]->outputs()[value->offset()]->node() : node);
}

bool goesToConv1d(Value* value) {
  return std::ranges::all_of(value->uses(), [](const Use& use) {
    Node* owner = use.user->kind() == prim::Return ? use.user->owningBlock()->owningNode() : nullptr;
    if (owner) return owner->kind() == prim::If && goesToConv1d(owner->output(use.offset));
    if (is(use.user, "aten::unsqueeze")) return goesToConv1d(use.user->output());
    return isConv1d(use.user) || is(use.user, "aten::dim");
  });
}

bool putsChannelsLast(Node* node, StaticValues& statics) {
  if (is(node, "aten::permute")) return statics.ints(node->input(1)) == std::vector<int64_t>{0, 2, 1};
  if (!is(node, "aten::transpose")) return false;
  const auto first = statics.ints(node->input(1)), second = statics.ints(node->input(2));
  return first && second && (first->front() + 3) % 3 + (second->front() + 3) % 3 == 3;
}

bool isView(const Node* node) {
  return isAnyOf(node, {"aten::contiguous", "aten::transpose", "aten::squeeze", "aten::view"});
}

bool isWithin(Node* node, Node* outer) {
  return node == outer || node->owningBlock()->owningNode() == outer;
}

// Whether a kernel made the value's memory for `reader` alone.
bool isFreshFor(Value* value, Node* reader) {
  Node* node = value->node();
  const auto isOwnUse = [&](const Use& use) { return isWithin(use.user, reader); };
  if (node->owningBlock() != reader->owningBlock() || !std::ranges::all_of(value->uses(), isOwnUse))
    return false;
  if (isAnyOf(node, {"quantized::linear_dynamic", "aten::dequantize"})) return isTensor(node->input(0));
  if (isView(node)) return isFreshFor(node->input(0), node);
  if (node->kind() != prim::If || node->outputs().size() != 1) return false;
  return std::ranges::all_of(node->blocks(), [&](Block* arm) {
    Value* source = arm->outputs()[0];
    while (source->node()->owningBlock() == arm && isView(source->node())) source = source->node()->input(0);
    const auto isHarmless = [](Node* step) { return isView(step) || step->kind() == prim::Constant; };
    return std::all_of(arm->nodes().begin(), arm->nodes().end(), isHarmless) && isFreshFor(source, node);
  });
}

}  // namespace

// Views are protected already, since the graph has an int8 convolution.
void keepChannelsLast(Graph& graph, StaticValues& statics) {
  const Aliasing aliasing(graph);
  for (Node* node : allNodes(graph)) {
    if (!is(node, "aten::dequantize") || !comesFromConv1d(node->input())) continue;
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

void activateInPlace(Graph& graph) {
  for (Node* node : allNodes(graph)) {
    if (!isActivation(node) || !isFreshFor(node->input(0), node)) continue;
    const std::string twin = c10::str(node->kind().toQualString(), "_");
    node->output()->replaceAllUsesWith(
        Builder::before(node).call(twin, {node->inputs().begin(), node->inputs().end()}));
    node->destroy();
  }
}

}  // namespace jitquant
