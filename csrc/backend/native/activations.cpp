#include "backend/native/activations.h"

namespace jitquant::native {

ActivationPlacement placeActivations(const Layers& layers, QParamSource& source) {
  ActivationPlacement placement{source, {}};
  for (const Layer& layer : layers) {
    const bool isStatic = layer.has(Precision::Static);
    if (layer.node && (isStatic || layer.has(Precision::PerRow)))
      placement.layers[&layer] = {source.channelQParams(layer),
                                  isStatic ? source.outputRange(layer) : at::Tensor()};
  }
  return placement;
}

}  // namespace jitquant::native
