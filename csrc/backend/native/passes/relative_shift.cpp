// The relative shift of Transformer-XL and Conformer pads a column onto its scores only so that a reshape
// moves each row one place further left. No padded value is ever read, so strides can do the same without the
// copy:
//
//   pad(x, [1, 0]).view(..., n + 1, t)[..., 1:, :].view(..., t, n)[..., :k]
//
// has x[..., i, t - 1 - i + j] at row i and column j. The model's own steps stay in a branch, for other
// sizes.
#include "backend/native/passes/common.h"
#include "ops/table.h"

namespace jitquant::native {
namespace {

constexpr const char* kIsShift = R"(
def f(x: Tensor, turned: List[int], restored: List[int], keys: int) -> bool:
    fits = False
    if x.dim() >= 2 and x.numel() > 0 and x.is_contiguous():
        batch, t, n = x.size()[:-2], x.size(-2), x.size(-1)
        fits = ((turned == batch + [n + 1, t] or turned == batch + [-1, t]) and restored == x.size()
                and keys > 0 and keys <= n - t + 1)
    return fits
)";

constexpr const char* kShifted = R"(
def f(x: Tensor, keys: int) -> Tensor:
    strides = [x.stride(dim) for dim in range(x.dim() - 2)] + [x.size(-1) - 1, 1]
    return x.as_strided(x.size()[:-1] + [keys], strides, x.storage_offset() + x.size(-2) - 1)
)";

bool isSliceFrom(Node* node, int64_t dim, double start, NativeGraph& graph) {
  return is(node, "aten::slice") && isTensor(node->input(0)) &&
         graph.dimFromEnd(node->input(0), node->input(1)) == dim && graph.number(node->input(4)) == 1 &&
         (node->input(2)->mustBeNone() ? 0.0 : graph.number(node->input(2))) == start;
}

bool isReshapeToList(Node* node) {
  return isAnyOf(node, {"aten::view", "aten::reshape"}) &&
         *node->input(1)->type() == *c10::ListType::ofInts();
}

// The five steps, in program order.
std::optional<std::vector<Node*>> matchShift(Node* pad, NativeGraph& graph) {
  if (!hasFamily(pad, Family::Pad) || graph.statics.isLate(pad->input(1)) ||
      graph.statics.ints(pad->input(1)) != std::vector<int64_t>{1, 0} || graph.worksOnSmallTensors(pad) ||
      !graph.isNeverWritten(pad->input(0)))
    return std::nullopt;
  std::vector<Node*> steps{pad};
  while (steps.size() < 5) {
    Node* next = soleUser(steps.back()->output());
    if (!next || next->outputs().size() != 1 || next->owningBlock() != pad->owningBlock())
      return std::nullopt;
    steps.push_back(next);
  }
  Value *rowsEnd = steps[2]->inputs().size() == 5 ? steps[2]->input(3) : nullptr,
        *result = steps[4]->output();
  const bool isShift =
      isReshapeToList(steps[1]) && isSliceFrom(steps[2], -2, 1, graph) &&
      (rowsEnd->mustBeNone() || graph.number(rowsEnd) >= std::numeric_limits<int32_t>::max()) &&
      isReshapeToList(steps[3]) && isSliceFrom(steps[4], -1, 0, graph) &&
      steps[4]->input(3)->type()->kind() == c10::TypeKind::IntType;
  if (!isShift || !graph.isNeverWritten(steps[1]->input(1)) || !graph.isNeverWritten(steps[3]->input(1)) ||
      !graph.isNeverWritten(result) || graph.aliasing.isReturned(result) || graph.aliasing.isStored(result) ||
      graph.isLayoutObserved(result))
    return std::nullopt;
  return steps;
}

}  // namespace

void viewRelativeShifts(NativeGraph& graph) {
  for (Node* pad : allNodes(graph.script)) {
    const auto steps = matchShift(pad, graph);
    if (!steps) continue;
    Value *scores = pad->input(0), *keys = steps->back()->input(3);
    Builder builder = Builder::after(steps->back());
    builder.bypass(*steps,
                   builder.script(kIsShift, {scores, (*steps)[1]->input(1), (*steps)[3]->input(1), keys}),
                   [&](Builder& arm) { return arm.script(kShifted, {scores, keys}); });
    graph.noteChangedLayout(pad->owningBlock()->owningNode()->output());
  }
}

}  // namespace jitquant::native
