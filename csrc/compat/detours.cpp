#include "compat/detours.h"

#include "ops/table.h"
#include "quant/scalars.h"

namespace jitquant {

bool mustStayInPlace(Node* node, const Aliasing& aliasing) {
  const bool oneOfSeveral = node->owningBlock()->owningNode() &&
                            isAnyOf(node, {"aten::upsample_nearest2d", "aten::upsample_nearest3d"});
  if (oneOfSeveral) return true;
  for (Value* list : node->inputs().slice(1)) {
    if (list->node()->kind() != prim::ListConstruct || !aliasing.isPinned(list)) continue;
    for (const Use& use : list->uses()) {
      const auto precedes = [&](Value* input) { return input->node()->isBefore(use.user); };
      if (isInPlace(use.user) && std::ranges::all_of(node->inputs().slice(1), precedes)) return true;
    }
  }
  return false;
}

// add_scalar_relu skips the relu if the number is a tensor, and add_scalar_out cannot widen its range.
Node* avoidFaultyScalarKernels(Node* node, Value* quantized, StaticValues& statics) {
  if (!isScalarSum(node)) return node;
  const auto number = statics.number(node->input(1));
  Node* user = soleUser(node->output());
  if (number && isTensor(node->input(1)) && user && isAnyOf(user, {"aten::relu", "aten::relu_"})) {
    node->replaceInput(1, Builder::before(node).constant(*number));
  }
  const auto grid = knownQParams(quantized, statics);
  const double shifted =
      grid && number ? static_cast<double>(grid->zeroPoint) - std::nearbyint(*number / grid->scale) : -1;
  return shifted >= 0 && shifted <= UInt8QParams::kQMax ? node : makeFunctional(node);
}

}  // namespace jitquant
