#include "transforms/speed/affine_steps.h"

#include "ops/shape_rules.h"
#include "ops/table.h"
#include "transforms/canonical/batch_norm.h"

namespace jitquant {
namespace {

// An operand as a vector, if it is a constant with at most one dimension of a size above one. It must vary
// along the same dimension as the step's other operands.
std::optional<at::Tensor> channelVector(Value* operand, AffineStep& step, StaticValues& statics) {
  if (statics.isLate(operand)) return std::nullopt;
  if (const auto number = statics.number(operand)) return at::full({1}, *number, at::kDouble);
  const auto tensor = statics.tensor(operand);
  if (!tensor || tensor->scalar_type() != at::kFloat || tensor->layout() != at::kStrided ||
      tensor->is_nested() || tensor->numel() == 0)
    return std::nullopt;
  step.minRank = std::max(step.minRank, tensor->dim());
  if (tensor->numel() > 1) {
    const c10::IntArrayRef sizes = tensor->sizes();
    const int64_t dim = std::ranges::find(sizes, tensor->numel()) - sizes.end();
    const int64_t others = std::max(step.map.scale.numel(), step.map.shift.numel());
    if (dim == 0 || step.dim.value_or(dim) != dim || (others > 1 && others != tensor->numel()))
      return std::nullopt;
    step.dim = dim;
  }
  return tensor->detach().flatten().to(at::kDouble);
}

AffineMap mapOfBatchNorm(Node* norm, StaticValues& statics) {
  const auto operand = [&](size_t index, double absent) {
    const auto tensor = statics.tensor(norm->input(index));
    return tensor ? tensor->detach().to(at::kDouble) : at::full({1}, absent, at::kDouble);
  };
  const at::Tensor scale = operand(1, 1) * (operand(4, 1) + *statics.number(argument(norm, "eps"))).rsqrt();
  return {scale, operand(2, 0) - operand(3, 0) * scale};
}

// addcmul(shift, x, scale), or with the factors swapped.
std::optional<AffineStep> stepOfAddcmul(Node* node, StaticValues& statics) {
  const size_t side = statics.isStatic(node->input(1)) ? 2 : 1;
  AffineStep step{node, node->input(side)};
  const auto weight = statics.number(node->input(3));
  const auto scale = weight ? channelVector(node->input(3 - side), step, statics) : std::nullopt;
  if (!scale) return std::nullopt;
  step.map.scale = *scale * *weight;
  const auto shift = channelVector(node->input(0), step, statics);
  if (!shift) return std::nullopt;
  step.map.shift = *shift;
  return step;
}

}  // namespace

std::optional<AffineStep> affineStepAt(Node* node, StaticValues& statics) {
  const std::string name = plainOpName(node);
  if (name.empty() || node->outputs().size() != 1 || !isTensor(node->output()) || node->inputs().empty())
    return std::nullopt;
  if (fixedChannels(node, statics)) return AffineStep{node, node->input(0), mapOfBatchNorm(node, statics)};
  if (name == "neg") return AffineStep{node, node->input(0), {.scale = -at::ones({1}, at::kDouble)}};
  if (is(node, "aten::addcmul")) return stepOfAddcmul(node, statics);

  const bool sums = name == "add" || name == "sub" || name == "rsub";
  const bool scales = name == "mul" || name == "div" || name == "true_divide";
  if ((!sums && !scales) || node->inputs().size() != (sums ? 3 : 2)) return std::nullopt;
  const size_t side = statics.isStatic(node->input(0)) ? 1 : 0;
  if (side == 1 && (isInPlace(node) || (scales && name != "mul"))) return std::nullopt;
  AffineStep step{node, node->input(side)};
  const auto constant =
      isTensor(step.input) ? channelVector(node->input(1 - side), step, statics) : std::nullopt;
  const auto alpha = sums ? statics.number(node->input(2)) : 1;
  if (!constant || !alpha) return std::nullopt;
  if (scales) {
    step.map.scale = name == "mul" ? *constant : constant->reciprocal();
    return step;
  }
  // The factors of the first and the second operand.
  const std::array factors =
      name == "rsub" ? std::array{-*alpha, 1.0} : std::array{1.0, name == "add" ? *alpha : -*alpha};
  step.map = {step.map.scale * factors[side], *constant * factors[1 - side]};
  return step;
}

bool onlyMovesElements(Node* node, StaticValues& statics) {
  if (isInPlace(node)) return false;
  if (hasFamily(node, Family::Dropout)) return !guardOf(node, statics);
  return keepsDtype(node) && isAnyOf(node, {"aten::contiguous", "aten::flatten", "aten::permute",
                                            "aten::reshape", "aten::squeeze", "aten::transpose",
                                            "aten::unflatten", "aten::unsqueeze", "aten::view"});
}

std::optional<int64_t> dimAfterMove(Node* node, int64_t dim, Shapes& shapes) {
  if (keepsSizes(node)) return dim;
  if (is(node, "aten::transpose")) {
    const auto first = shapes.fromEnd(node->input(0), node->input(1)),
               second = shapes.fromEnd(node->input(0), node->input(2));
    return !first || !second ? std::nullopt : dim == first ? second : dim == second ? first : dim;
  }
  if (is(node, "aten::permute")) {
    const auto order = shapes.statics.ints(node->input(1)).value_or(std::vector<int64_t>());
    const auto found = std::ranges::find_if(
        order, [&](int64_t from) { return from == dim || from == dim + std::ssize(order); });
    return found == order.end() ? std::nullopt : std::optional(found - order.end());
  }
  // A reshape keeps a dimension if one of the result has its size, and as many elements after it.
  const auto result = shapes.extentsOf(node->output());
  Extent after;
  for (int64_t later = dim + 1; later < 0; ++later) after = after * shapes.sizeOf(node->input(0), later);
  const Extent size = shapes.sizeOf(node->input(0), dim);
  for (int64_t place = -1; result && place >= -std::ssize(*result); --place) {
    if (result->end()[place] == size && productOf({result->end() + place + 1, result->end()}) == after)
      return place;
  }
  return std::nullopt;
}

}  // namespace jitquant
