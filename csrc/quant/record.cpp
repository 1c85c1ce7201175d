#include "quant/record.h"

#include "quant/weights.h"

namespace jitquant {
namespace {

ChannelQParams inputQParamsOf(const Layer& layer, QParamSource& source, StaticValues& statics) {
  Builder builder = Builder::before(layer.node);
  if (const auto grid = source.channelGrid(layer))
    return {builder.constant(grid->scale), builder.constant(grid->zeroPoints),
            builder.constant(grid->factors), builder.constant(grid->means)};
  const QParamValues whole = source.activation(builder, layer.probes[0]);
  return {
      whole.scale,
      builder.script("def f(level: int, channels: int):\n    return torch.full([channels], level, dtype=6)",
                     {whole.zeroPoint, inputLayoutOf(layer.node, statics).first})};
}

}  // namespace

Placement recordLayers(Layers& layers, const Settings& settings, QParamSource& source,
                       StaticValues& statics) {
  Placement placement;
  for (Layer& layer : layers) {
    if (!layer.node || (layer.has(Precision::Float) && !layer.followsKernels)) continue;
    PlacedOp placed{layer.node, &layer, layer.format()};
    if (layer.has(Precision::WeightOnly))
      placed.weights = roundWeights(layer, settings.schemes[layer.scheme], {}, source, statics);
    if (layer.has(Precision::Static)) {
      placed.inputQParams = inputQParamsOf(layer, source, statics);
      placed.outputRange = source.outputRange(layer);
    }
    placement[layer.node->owningGraph()].push_back(std::move(placed));
  }
  return placement;
}

}  // namespace jitquant
