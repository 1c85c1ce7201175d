// A part of a cat that other layers read has their qparams, and the cat would requantize it. If the layers
// after the cat take those over, it is rounded only once, and can be written in place.
#include "backend/native/graph/channel_views.h"
#include "backend/native/passes/passes.h"

namespace jitquant::native {
namespace {

// A channel's scale is folded into the weights, whose rounding error grows if it is far from the chosen one.
constexpr double kMaxScaleRatio = 4;

at::Tensor knownTensor(Value* value, NativeGraph& graph) {
  return (value && !graph.statics.isLate(value) ? graph.statics.tensor(value) : std::nullopt)
      .value_or(at::Tensor());
}

// Undefined if no part has other qparams than the cat.
at::Tensor qparamsOfParts(const CatOp& cat, NativeGraph& graph) {
  const at::Tensor own = knownTensor(cat.outputQParams, graph);
  if (!own.defined() || !cat.joinsChannels || !cat.hasEmptyEpilogue()) return {};
  const at::Tensor table = own.clone();
  int64_t offset = 0;
  for (const Port& part : cat.parts) {
    const int64_t channels = channelsOf(part, cat.spatialDims, graph);
    if (channels == 0 || offset + channels > table.size(1)) return {};
    const auto view = channelViewOf(part, graph);
    const at::Tensor whole = knownTensor(view ? view->producer->outputQParams.get() : nullptr, graph),
                     slot = table.narrow(1, std::exchange(offset, offset + channels), channels);
    if (!whole.defined()) continue;
    const at::Tensor given = whole.narrow(1, view->first, channels), ratios = given[0] / slot[0];
    if (at::maximum(ratios, ratios.reciprocal()).max().item<double>() <= kMaxScaleRatio) slot.copy_(given);
  }
  return table.equal(own) ? at::Tensor() : table;
}

}  // namespace

void shareCatQParams(NativeGraph& graph) {
  std::unordered_map<size_t, int64_t> weightUses;
  for (GemmOp* op : graph.ops<GemmOp>()) ++weightUses[*graph.statics.identity(op->weights.weight)];
  for (CatOp* cat : graph.ops<CatOp>()) {
    std::vector<GemmOp*> layers;
    bool canChange = true;
    for (const ChannelUse& use : channelUsesOf(*cat, graph)) {
      auto* layer = dynamic_cast<GemmOp*>(use.reader);
      if (!layer || use.port != &layer->input) continue;
      // A shared weight would be packed twice, and a layer without factors has learned its qparams.
      canChange &= use.view.count == 0 && layer->inputFactors &&
                   weightUses[*graph.statics.identity(layer->weights.weight)] == 1;
      layers.push_back(layer);
    }
    const at::Tensor table = canChange ? qparamsOfParts(*cat, graph) : at::Tensor();
    if (!table.defined()) continue;
    Builder builder = Builder::before(cat->node);
    cat->outputQParams = builder.constant(table);
    for (GemmOp* layer : layers) {
      layer->inputQParams = cat->outputQParams;
      layer->inputFactors = builder.constant(table[0] / *graph.number(layer->inputScale));
      layer->inputZeroPoints = builder.constant(table[1].clone());
    }
  }
}

}  // namespace jitquant::native
