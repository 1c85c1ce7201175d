#include "quant/record.h"

#include "quant/weights.h"

namespace jitquant {
namespace {

ChannelQParams insertQParams(Builder& builder, const Layer& layer, const std::optional<ChannelGrid>& grid,
                             QParamSource& source, StaticValues& statics) {
  if (grid)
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
    // Calibration has shown the length only of convolutions that passed their guard.
    if (!layer.node || (layer.has(Precision::Float) && !layer.followsKernels && !layer.outputLength))
      continue;
    PlacedOp placed{layer.node, &layer, layer.format()};
    if (layer.has(Precision::WeightOnly))
      placed.weights = roundWeights(layer, settings.schemes[layer.scheme], {}, source, statics);
    if (layer.has(Precision::Static)) {
      placed.insertInputQParams = [&, grid = source.channelGrid(layer)](Builder& builder) {
        return insertQParams(builder, layer, grid, source, statics);
      };
      placed.outputRange = source.outputRange(layer);
    }
    const auto grid = layer.has(Precision::PerRow) ? source.channelGrid(layer) : std::nullopt;
    if (grid && (grid->factors != 1).any().item<bool>())
      placed.insertInputQParams = [=](Builder& builder) {
        return ChannelQParams{.factors = builder.constant(grid->factors)};
      };
    placement[layer.node->owningGraph()].push_back(std::move(placed));
  }
  return placement;
}

}  // namespace jitquant
