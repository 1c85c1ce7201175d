// The ops that make the parts of a cat write straight into its result. The cat stays, and copies only the
// parts that are not there. A part that is a cat itself brings its own parts along.
#include "backend/native/graph/channel_views.h"
#include "backend/native/passes/passes.h"

namespace jitquant::native {
namespace {

struct PartInPlace {
  EpilogueOp* producer;
  int64_t offset;
};

bool isStoredAsInCat(const EpilogueOp& part, const CatOp& cat, int64_t offset, int64_t channels,
                     NativeGraph& graph) {
  if (!part.outputQParams || !cat.outputQParams) return !part.outputQParams && !cat.outputQParams;
  const auto own = graph.statics.tensor(part.outputQParams), all = graph.statics.tensor(cat.outputQParams);
  return own && all && own->equal(all->slice(1, offset, offset + channels));
}

// A part has gaps between its pixels then, which only native ops read as fast.
bool canLieInCat(EpilogueOp& part, const CatOp& cat, NativeGraph& graph) {
  const std::vector<ChannelUse> uses = channelUsesOf(part, graph);
  return part.spatialDims == cat.spatialDims && part.outputLayout == Layout::NHWC &&
         part.destination.total == 0 && part.node->owningBlock() == cat.node->owningBlock() &&
         graph.isNeverWritten(part.output()) && std::ranges::count(cat.node->inputs(), part.output()) == 1 &&
         std::ranges::all_of(uses, [](const ChannelUse& use) { return use.reader != nullptr; });
}

// Adds the ops that can write into the cat, which lies at `offset` in the buffer.
void collectParts(const CatOp& cat, int64_t offset, NativeGraph& graph, std::vector<PartInPlace>& found) {
  const auto isKnown = [&](const Port& part) { return channelsOf(part, cat.spatialDims, graph) > 0; };
  if (!cat.joinsChannels || !cat.hasEmptyEpilogue() || !std::ranges::all_of(cat.parts, isKnown)) return;
  for (int64_t first = 0; const Port& part : cat.parts) {
    const int64_t channels = channelsOf(part, cat.spatialDims, graph);
    auto* producer = graph.producerOf<EpilogueOp>(part);
    if (producer && canLieInCat(*producer, cat, graph) &&
        isStoredAsInCat(*producer, cat, first, channels, graph)) {
      found.push_back({producer, offset + first});
      producer->destination.total = channels;  // taken, until the buffer's width is set
      if (const auto* inner = dynamic_cast<const CatOp*>(producer))
        collectParts(*inner, offset + first, graph, found);
    }
    first += channels;
  }
}

}  // namespace

void placeCatParts(NativeGraph& graph) {
  const std::vector<CatOp*> cats = graph.ops<CatOp>();
  for (CatOp* cat : cats | std::views::reverse) {
    const int64_t total = channelsOf(cat->output(), cat->spatialDims, graph);
    if (total == 0 || cat->destination.total > 0 || cat->outputLayout != Layout::NHWC ||
        !graph.isNeverWritten(cat->output()))
      continue;
    std::vector<PartInPlace> parts;
    collectParts(*cat, 0, graph, parts);
    if (parts.empty()) continue;
    parts.push_back({cat, 0});
    std::ranges::sort(parts, [](const PartInPlace& a, const PartInPlace& b) {
      return a.producer->node->isBefore(b.producer->node);
    });
    for (const auto& [producer, offset] : parts) {
      producer->destination.earlierPart =
          producer == parts[0].producer ? nullptr : parts[0].producer->output();
      producer->destination.offset = offset;
      producer->destination.total = total;
    }
  }
}

}  // namespace jitquant::native
