#include "ops/table.h"
#include "transforms/speed/speed.h"

namespace jitquant {
namespace {

bool isWholeSlice(Node* node, StaticValues& statics) {
  if (!is(node, "aten::slice") || !isTensor(node->input(0)) || node->inputs().size() != 5) return false;
  const auto isOpen = [&](Value* bound, int64_t end) {
    return bound->mustBeNone() || statics.ints(bound) == std::vector{end};
  };
  return isOpen(node->input(2), 0) && isOpen(node->input(3), std::numeric_limits<int64_t>::max()) &&
         statics.number(node->input(4)) == 1;
}

// What the node's output equals, or null.
Value* unchangedInput(Node* node, const Aliasing& aliasing, StaticValues& statics) {
  if (is(node, "aten::Int") && node->input()->node()->kind() == prim::NumToTensor) {
    Value* number = node->input()->node()->input();
    const bool holds = number->type()->kind() == c10::TypeKind::IntType && !aliasing.isWritten(node->input());
    return holds ? number : nullptr;
  }
  if (hasFamily(node, Family::Dropout) && !isInPlace(node))
    return guardOf(node, statics) ? nullptr : node->input(0);
  if (!isWholeSlice(node, statics)) return nullptr;
  // A slice is a tensor of its own, whose shape can be changed in place.
  Value* slice = node->output();
  if (aliasing.isWritten(slice) || aliasing.isPinned(slice)) return nullptr;
  const bool isOnlyIndexed = std::ranges::all_of(
      slice->uses(), [](const Use& use) { return isAnyOf(use.user, {"aten::select", "aten::slice"}); });
  return isOnlyIndexed || !(aliasing.isReturned(slice) || aliasing.isStored(slice)) ? node->input(0)
                                                                                    : nullptr;
}

}  // namespace

void removeIdleOps(Graph& graph, StaticValues& statics) {
  const Aliasing aliasing(graph);
  for (Node* node : allNodes(graph)) {
    if (Value* input = unchangedInput(node, aliasing, statics)) {
      node->output()->replaceAllUsesWith(input);
      node->destroy();
    }
  }
}

}  // namespace jitquant
