// Pixel and channel shuffles become shuffle ops, so that the tensors around them stay NHWC. ShuffleNet spells
// its own:
//
//   x.view(b, groups, c / groups, h, w).transpose(1, 2).reshape(b, c, h, w)
#include "backend/native/passes/common.h"

namespace jitquant::native {
namespace {

using runtime::Shuffling;

struct FoundShuffle {
  Value* image;
  Shuffling mode;
  int64_t factor, spatialDims;
};

bool isResizingView(Node* node) {
  return isAnyOf(node, {"aten::view", "aten::reshape"});
}

Match<FoundShuffle> matchSpelledShuffle(Node* merge, NativeGraph& graph) {
  Node* swap = merge->input(0)->node();
  if (is(swap, "aten::contiguous")) swap = swap->input(0)->node();
  if (!is(swap, "aten::transpose") || !isResizingView(swap->input(0)->node())) return {};
  Value *grouped = swap->input(0), *image = grouped->node()->input(0);
  const auto whole = graph.shapes.extentsOf(image), parts = graph.shapes.extentsOf(grouped);
  const auto first = graph.dimFromEnd(grouped, swap->input(1)),
             second = graph.dimFromEnd(grouped, swap->input(2));
  if (!whole || !parts || !first || !second || whole->size() < 3 || std::ssize(*whole) > 2 + runtime::kAxes ||
      parts->size() != whole->size() + 1 || graph.shapes.extentsOf(merge->output()) != whole)
    return {};
  const int64_t dims = std::ssize(*whole) - 2;
  const auto groups = (*parts)[1].number();
  if (groups <= 1 || std::minmax({*first, *second}) != std::pair(-dims - 2, -dims - 1) ||
      (*parts)[0] != (*whole)[0] || !std::equal(whole->begin() + 2, whole->end(), parts->begin() + 3))
    return {};
  if (!graph.isNeverWritten(image) || !graph.isNeverWritten(merge->input(0))) return kChangedInPlace;
  return FoundShuffle{image, Shuffling::Channels, *groups, dims};
}

Match<FoundShuffle> matchShuffleOp(Node* node, NativeGraph& graph) {
  const auto factor = graph.number(node->input(1));
  if (!(factor >= 1 && factor <= 1 << 12)) return kArgumentsVary;
  const auto found = [&](Shuffling mode, int64_t dims) {
    return FoundShuffle{node->input(0), mode, static_cast<int64_t>(*factor), dims};
  };
  if (is(node, "aten::pixel_shuffle")) return found(Shuffling::Pixels, 2);
  if (is(node, "aten::pixel_unshuffle")) return found(Shuffling::PixelsToChannels, 2);
  const auto rank = graph.infoOf(node->input(0)).rank;
  if (rank < 3 || rank > 2 + runtime::kAxes) return Declined{"the rank of its input is not known"};
  return found(Shuffling::Channels, *rank - 2);
}

Match<FoundShuffle> matchShuffle(Node* node, NativeGraph& graph) {
  if (!isResizingView(node) &&
      !isAnyOf(node, {"aten::pixel_shuffle", "aten::pixel_unshuffle", "aten::channel_shuffle"}))
    return {};
  Match<FoundShuffle> match =
      isResizingView(node) ? matchSpelledShuffle(node, graph) : matchShuffleOp(node, graph);
  if (!match.found) return match;
  const Match<bool> usable = matchImageOp(node, match.found->image, graph);
  return usable.found ? match : usable.reason ? Declined{*usable.reason} : Match<FoundShuffle>();
}

}  // namespace

EpilogueOp* raiseShuffle(Node* node, NativeGraph& graph) {
  const auto found = graph.accept(matchShuffle(node, graph), node, "shuffle");
  if (!found) return nullptr;
  ShuffleOp& op = graph.insert<ShuffleOp>(node);
  op.input = found->image;
  op.spatialDims = found->spatialDims;
  op.mode = found->mode;
  op.factor = found->factor;
  graph.fuse(node, op);
  return &op;
}

}  // namespace jitquant::native
