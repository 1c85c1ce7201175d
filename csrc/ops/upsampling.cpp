#include "ops/upsampling.h"

#include "ops/table.h"

namespace jitquant {
namespace {

// A scripted F.interpolate fills its list of factors in a loop.
bool holdsOnlyWholeNumbers(Value* value) {
  Node* node = value->node();
  if (node->kind() == prim::If) {
    return std::ranges::all_of(
        node->blocks(), [&](Block* arm) { return holdsOnlyWholeNumbers(arm->outputs()[value->offset()]); });
  }
  if (node->kind() == prim::ListConstruct || node->kind() == prim::unchecked_cast) {
    return std::ranges::all_of(node->inputs(), holdsOnlyWholeNumbers) &&
           std::ranges::all_of(value->uses(), [](const Use& use) {
             return is(use.user, "aten::append")
                        ? use.offset == 0 && holdsOnlyWholeNumbers(use.user->input(1))
                        : !isInPlace(use.user);
           });
  }
  const auto constant = torch::jit::toIValue(value);
  if (!constant) return node->kind() == prim::Uninitialized;
  const auto isWhole = [](double number) { return number == std::floor(number); };
  return constant->isDoubleList() ? std::ranges::all_of(constant->toDoubleVector(), isWhole)
                                  : !constant->isDouble() || isWhole(constant->toDouble());
}

}  // namespace

bool mayUpsampleNearestByFraction(Node* node) {
  if (!hasFamily(node, Family::Upsample) || !functionalName(node).starts_with("aten::upsample_nearest"))
    return false;
  if (Value* factors = argument(node, "scale_factors")) return !holdsOnlyWholeNumbers(factors);
  // These need not agree with the size.
  return !std::ranges::all_of(node->inputs().slice(2), &Value::mustBeNone);
}

}  // namespace jitquant
