#include "backend/native/activations.h"

#include "ops/table.h"

namespace jitquant::native {

ActivationPlacement placeActivations(const Layers& layers, QParamSource& source) {
  ActivationPlacement placement{source, {}};
  for (const Layer& layer : layers) {
    if (!layer.node || !hasRule(layer.node, Rule::Weighted)) continue;
    const bool isStatic = layer.has(Precision::Static);
    placement.layers[&layer] = {isStatic || layer.has(Precision::PerRow) || layer.has(Precision::WeightOnly)
                                    ? source.channelQParams(layer)
                                    : std::nullopt,
                                source.inputCovariance(layer),
                                isStatic ? source.outputRange(layer) : at::Tensor(),
                                source.typicalInputSize(layer)};
  }
  return placement;
}

}  // namespace jitquant::native
