// The kernels work in NHWC, so NCHW costs the producer a transposition, and a native reader another.
#include "backend/native/graph/channel_views.h"
#include "backend/native/passes/passes.h"
#include "ops/table.h"

namespace jitquant::native {
namespace {

// Whether the node would move the channels last if its input had a batch, which is not known. Either layout
// is right, so a guess will do.
bool likelyMovesChannelsLast(Node* node, int64_t dims, StaticValues& statics) {
  if (is(node, "aten::flatten")) {
    Node* next = soleDataUser(node->output());
    return statics.number(node->input(1)) == 2 && statics.number(node->input(2)) == -1 && next &&
           likelyMovesChannelsLast(next, 1, statics);
  }
  const auto first = is(node, "aten::transpose") && dims == 1 ? statics.number(node->input(1)) : std::nullopt;
  const auto second = first ? statics.number(node->input(2)) : std::nullopt;
  return second && *first != 0 && *second != 0 && *first != -3 && *second != -3;
}

bool suitsNhwc(const ChannelUse& use, NativeGraph& graph) {
  Node* user = use.use.user;
  // These are as fast in any order.
  const bool takesAnyOrder =
      graph.opAt<PointwiseOp>(user) || graph.opAt<ReduceOp>(user) || graph.opAt<RearrangeOp>(user);
  return use.reader || use.view.dimsAfter == 0 || takesAnyOrder ||
         likelyMovesChannelsLast(user, use.view.dimsAfter, graph.statics);
}

Match<Layout> matchNhwc(EpilogueOp& op, NativeGraph& graph) {
  const std::vector<ChannelUse> uses = channelUsesOf(op, graph);
  if (op.spatialDims == 0 ||
      !std::ranges::all_of(uses, [&](const ChannelUse& use) { return suitsNhwc(use, graph); }))
    return {};
  if (graph.aliasing.isPinned(op.output())) return kChangedInPlace;
  const auto isOpReadingItWhole = [&](const ChannelUse& use) {
    return use.reader && valueOf(use.use) == op.output();
  };
  if (!std::ranges::all_of(uses, isOpReadingItWhole) && graph.isLayoutObserved(op.output()))
    return kLayoutIsObserved;
  return Layout::NHWC;
}

}  // namespace

void assignLayouts(NativeGraph& graph) {
  for (EpilogueOp* op : graph.ops<EpilogueOp>())
    op->outputLayout = graph.accept(matchNhwc(*op, graph), op->node, "NHWC layout").value_or(Layout::NCHW);
}

}  // namespace jitquant::native
