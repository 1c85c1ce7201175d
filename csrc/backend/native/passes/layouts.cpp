// The kernels work in NHWC, so NCHW costs the producer a transposition, and a native reader another.
#include "backend/native/passes/common.h"
#include "ops/table.h"

namespace jitquant::native {
namespace {

// Whether the node is a view whose result is contiguous if its input is NHWC.
bool movesChannelsLast(Node* node, int64_t dims, StaticValues& statics) {
  if (is(node, "aten::permute")) {
    const auto order = statics.ints(node->input(1));
    return order && std::ssize(*order) == dims + 2 && order->back() == 1;
  }
  if (is(node, "aten::flatten")) {
    Node* next = soleDataUser(node->output());
    return statics.number(node->input(1)) == 2 && statics.number(node->input(2)) == -1 && next &&
           movesChannelsLast(next, 1, statics);
  }
  const auto first = is(node, "aten::transpose") && dims == 1 ? statics.number(node->input(1)) : std::nullopt;
  const auto second = first ? statics.number(node->input(2)) : std::nullopt;
  return second && *first != 0 && *second != 0 && *first != -3 && *second != -3;
}

Match<Layout> matchNhwc(const EpilogueOp& op, NativeGraph& graph) {
  std::vector<Use> inTorch = dataUses(op.output());
  std::erase_if(inTorch, [&](const Use& use) { return readerAt(use, op, graph).has_value(); });
  const auto prefersNhwc = [&](const Use& use) {
    return movesChannelsLast(use.user, op.spatialDims, graph.statics);
  };
  if (op.spatialDims == 0 || !std::ranges::all_of(inTorch, prefersNhwc)) return {};
  if (graph.aliasing.isPinned(op.output())) return kChangedInPlace;
  if (!inTorch.empty() && graph.isLayoutObserved(op.output())) return kLayoutIsObserved;
  return Layout::NHWC;
}

}  // namespace

void assignLayouts(NativeGraph& graph) {
  for (EpilogueOp* op : graph.ops<EpilogueOp>())
    op->outputLayout = graph.accept(matchNhwc(*op, graph), op->node, "NHWC layout").value_or(Layout::NCHW);
}

}  // namespace jitquant::native
