// The ops that make the parts of a cat write straight into its result. The cat stays, and copies only the
// parts that are not there.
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
  return part.kind != OpKind::Cat && part.spatialDims == cat.spatialDims &&
         part.outputLayout == Layout::NHWC && part.destination.total == 0 &&
         part.node->owningBlock() == cat.node->owningBlock() && graph.isNeverWritten(part.output()) &&
         std::ranges::count(cat.node->inputs(), part.output()) == 1 &&
         std::ranges::all_of(uses, [](const ChannelUse& use) { return use.reader != nullptr; });
}

// In program order.
std::vector<PartInPlace> matchPartsInPlace(const CatOp& cat, NativeGraph& graph) {
  std::vector<PartInPlace> found;
  int64_t offset = 0;
  for (const Port& part : cat.parts) {
    const int64_t channels = channelsOf(part, cat.spatialDims, graph);
    auto* producer = graph.producerOf<EpilogueOp>(part);
    if (producer && canLieInCat(*producer, cat, graph) &&
        isStoredAsInCat(*producer, cat, offset, channels, graph))
      found.push_back({producer, offset});
    offset += channels;
  }
  std::ranges::sort(found, [](const PartInPlace& a, const PartInPlace& b) {
    return a.producer->node->isBefore(b.producer->node);
  });
  return found;
}

}  // namespace

void placeCatParts(NativeGraph& graph) {
  for (CatOp* cat : graph.ops<CatOp>()) {
    const int64_t total = cat->joinsChannels ? channelsOf(cat->output(), cat->spatialDims, graph) : 0;
    const auto isKnown = [&](const Port& part) { return channelsOf(part, cat->spatialDims, graph) > 0; };
    if (total == 0 || !std::ranges::all_of(cat->parts, isKnown) || !cat->hasEmptyEpilogue() ||
        cat->outputLayout != Layout::NHWC || !graph.isNeverWritten(cat->output()))
      continue;
    Value* first = nullptr;
    for (const auto& [producer, offset] : matchPartsInPlace(*cat, graph)) {
      producer->destination.earlierPart = first;
      producer->destination.offset = offset;
      producer->destination.total = total;
      if (!first) first = producer->output();
    }
    cat->destination.earlierPart = first;
    cat->destination.total = first ? total : 0;
  }
}

}  // namespace jitquant::native
