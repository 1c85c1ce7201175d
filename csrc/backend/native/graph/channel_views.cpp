#include "backend/native/graph/channel_views.h"

#include "ops/table.h"

namespace jitquant::native {
namespace {

using View = std::optional<ChannelView>;

// The node whose first input a value may be a view of. For a part of a list, it is the one that splits.
Node* viewingNodeOf(Value* value) {
  Node* node = value->node();
  if (node->kind() == prim::ListUnpack) {
    Node* split = node->input()->node();
    return soleUser(node->input()) && isAnyOf(split, {"aten::chunk", "aten::split", "aten::split_with_sizes"})
               ? split
               : nullptr;
  }
  return isAnyOf(node, {"aten::permute", "aten::transpose", "aten::flatten", "aten::reshape", "aten::view",
                        "aten::slice", "aten::narrow"}) &&
                 isTensor(node->input(0))
             ? node
             : nullptr;
}

std::optional<std::vector<int64_t>> fixedInts(Value* value, NativeGraph& graph) {
  return graph.statics.isLate(value) ? std::nullopt : graph.statics.ints(value);
}

View throughPermute(ChannelView view, Node* node, NativeGraph& graph) {
  const auto order = fixedInts(node->input(1), graph);
  for (int64_t i = 0, rank = order ? std::ssize(*order) : 0; i < rank; ++i) {
    if (((*order)[i] + rank) % rank != rank - 1 - view.dimsAfter) continue;
    view.dimsAfter = rank - 1 - i;
    return view;
  }
  return std::nullopt;
}

// The channels stay a dimension of their own if as many elements lie before them, or after them.
View throughReshape(ChannelView view, Node* node, NativeGraph& graph) {
  const auto from = graph.shapes.extentsOf(node->input(0)), to = graph.shapes.extentsOf(node->output());
  if (!from || !to || std::ssize(*from) <= view.dimsAfter) return std::nullopt;
  const auto product = [](auto begin, auto end) {
    return std::accumulate(begin, end, Extent(), std::multiplies());
  };
  const auto channels = from->end() - view.dimsAfter - 1;
  for (auto own = to->begin(); own != to->end(); ++own) {
    if (*own != *channels || (product(to->begin(), own) != product(from->begin(), channels) &&
                              product(own + 1, to->end()) != product(channels + 1, from->end())))
      continue;
    view.dimsAfter = to->end() - own - 1;
    return view;
  }
  return std::nullopt;
}

// The first channel and the end of one part of a split, or of a slice.
std::optional<std::pair<int64_t, int64_t>> channelRangeOf(Value* part, Node* node, int64_t channels,
                                                          NativeGraph& graph) {
  const auto integer = [&](size_t input) {
    const auto ints = fixedInts(node->input(input), graph);
    return ints && ints->size() == 1 ? std::optional(ints->front()) : std::nullopt;
  };
  const auto wrapped = [&](int64_t index) {
    return std::clamp<int64_t>(index < 0 ? index + channels : index, 0, channels);
  };
  if (is(node, "aten::slice")) {
    const auto start = node->input(2)->mustBeNone() ? 0 : integer(2),
               end = node->input(3)->mustBeNone() ? channels : integer(3);
    return start && end && integer(4) == 1 ? std::optional(std::pair(wrapped(*start), wrapped(*end)))
                                           : std::nullopt;
  }
  if (is(node, "aten::narrow")) {
    const auto start = integer(2), length = integer(3);
    return start && length && *length <= channels
               ? std::optional(std::pair(wrapped(*start), wrapped(*start) + *length))
               : std::nullopt;
  }
  const auto sizes = fixedInts(node->input(1), graph);
  const auto index = static_cast<int64_t>(part->offset());
  if (!sizes || sizes->empty() || std::ranges::min(*sizes) <= 0 || std::ranges::max(*sizes) > channels)
    return std::nullopt;
  if (node->input(1)->type()->kind() == c10::TypeKind::IntType) {
    const int64_t size =
        is(node, "aten::chunk") ? runtime::ceilDiv(channels, sizes->front()) : sizes->front();
    return std::pair(index * size, std::min(channels, (index + 1) * size));
  }
  if (index >= std::ssize(*sizes)) return std::nullopt;
  const int64_t first = std::reduce(sizes->begin(), sizes->begin() + index);
  return std::pair(first, first + (*sizes)[index]);
}

View throughView(ChannelView view, Value* value, Node* node, NativeGraph& graph) {
  if (is(node, "aten::permute")) return throughPermute(view, node, graph);
  if (isAnyOf(node, {"aten::reshape", "aten::view"})) return throughReshape(view, node, graph);
  Value* input = node->input(0);
  const int64_t axis = -view.dimsAfter - 1;
  if (isAnyOf(node, {"aten::transpose", "aten::flatten"})) {
    const auto first = graph.dimFromEnd(input, node->input(1)),
               second = graph.dimFromEnd(input, node->input(2));
    if (!first || !second) return std::nullopt;
    if (is(node, "aten::transpose")) {
      view.dimsAfter = -(axis == *first ? *second : axis == *second ? *first : axis) - 1;
    } else if (*first > *second || (*first <= axis && axis <= *second)) {
      return std::nullopt;
    } else if (*first > axis) {
      view.dimsAfter -= *second - *first;
    }
    return view;
  }
  const auto dim = graph.dimFromEnd(input, argument(node, "dim"));
  view.isCropped |= dim != axis;
  if (dim != axis) return dim ? View(view) : std::nullopt;
  const int64_t channels = channelsOf(input, view.dimsAfter, graph);
  const auto range = channels > 0 ? channelRangeOf(value, node, channels, graph) : std::nullopt;
  if (!range || range->first >= range->second || range->second > channels) return std::nullopt;
  if (range->second - range->first == channels) return view;
  view.first += range->first;
  view.count = range->second - range->first;
  return view;
}

int64_t outputChannelsOf(const EpilogueOp& op, NativeGraph& graph) {
  if (const auto* gemm = dynamic_cast<const GemmOp*>(&op)) return gemm->geometry.outputChannels;
  if (op.kind == OpKind::Matmul) return 0;
  if (const auto* cat = dynamic_cast<const CatOp*>(&op)) {
    int64_t total = 0;
    for (const Port& part : cat->parts) {
      const int64_t own = cat->joinsChannels ? channelsOf(part, op.spatialDims, graph) : 0;
      if (own == 0) return 0;
      total += own;
    }
    return total;
  }
  const int64_t channels = channelsOf(op.input, op.spatialDims, graph);
  const auto* shuffle = dynamic_cast<const ShuffleOp*>(&op);
  if (!shuffle || shuffle->mode == runtime::Shuffling::Channels) return channels;
  const int64_t area = shuffle->factor * shuffle->factor;
  return shuffle->mode == runtime::Shuffling::Pixels ? channels / area : channels * area;
}

void collectUses(Value* value, const ChannelView& view, NativeGraph& graph, std::vector<ChannelUse>& found) {
  for (const Use& use : value->uses()) {
    Port* port = graph.portAt(use);
    if (hasRule(use.user, Rule::Metadata) || (port && port->role() == Role::Destination)) continue;
    if (auto* reader = graph.opAt<EpilogueOp>(use.user); reader && reader->spatialDims == view.dimsAfter) {
      found.push_back({use, view, reader, port});
      continue;
    }
    Node* last = use.user;
    if (Node* next = last->outputs().size() == 1 ? soleUser(last->output()) : nullptr;
        next && next->kind() == prim::ListUnpack)
      last = next;
    std::vector<ChannelView> views;
    for (Value* output : last->outputs()) {
      const bool isView =
          use.offset == 0 && viewingNodeOf(output) == use.user && !graph.aliasing.isPinned(output);
      if (const View next = isView ? throughView(view, output, use.user, graph) : std::nullopt)
        views.push_back(*next);
    }
    if (views.empty() || views.size() < last->outputs().size()) {
      found.push_back({use, view});
      continue;
    }
    for (size_t i = 0; i < views.size(); ++i) collectUses(last->output(i), views[i], graph, found);
  }
}

}  // namespace

std::optional<ChannelView> channelViewOf(Value* value, NativeGraph& graph) {
  if (auto* op = graph.producerOf<EpilogueOp>(value)) return ChannelView{op, op->spatialDims};
  Node* node = graph.aliasing.isPinned(value) ? nullptr : viewingNodeOf(value);
  const View view = node ? channelViewOf(node->input(0), graph) : std::nullopt;
  return view ? throughView(*view, value, node, graph) : std::nullopt;
}

int64_t channelsOf(Value* value, int64_t dimsAfter, NativeGraph& graph) {
  if (graph.aliasing.isPinned(value)) return 0;
  const auto extents = graph.shapes.extentsOf(value);
  if (const auto known = extents && std::ssize(*extents) > dimsAfter ? extents->end()[-dimsAfter - 1].number()
                                                                     : std::nullopt;
      known > 1)
    return *known;
  const View view = channelViewOf(value, graph);
  if (!view || view->dimsAfter != dimsAfter) return 0;
  if (view->count > 0) return view->count;
  EpilogueOp& op = *view->producer;
  if (!op.knownChannels) op.knownChannels = outputChannelsOf(op, graph);
  const bool mayBroadcast = op.knownChannels == 1 && (op.other || !op.program.operands.empty());
  return mayBroadcast ? 0 : op.knownChannels;
}

std::vector<ChannelUse> channelUsesOf(EpilogueOp& producer, NativeGraph& graph) {
  std::vector<ChannelUse> found;
  collectUses(producer.output(), {&producer, producer.spatialDims}, graph, found);
  return found;
}

}  // namespace jitquant::native
