// Where the native backend quantizes activations. Its kernels quantize their own inputs, so the graph gets no
// Q/DQ nodes: each layer gets the qparams of its input, and quantizeEdges later moves that work to producers.
#pragma once

#include "quant/qparam_sources.h"

namespace jitquant::native {

struct LayerStatistics {
  std::optional<ChannelQParams> input;  // without them, a static layer has one scale from its probe
  std::optional<Covariance> covariance;
  at::Tensor outputRange;
  double typicalInputSize;
};

struct ActivationPlacement {
  QParamSource& source;
  std::unordered_map<const Layer*, LayerStatistics> layers;
};

// Before any graph is edited, as layers in different methods can share their qparams.
ActivationPlacement placeActivations(const Layers& layers, QParamSource& source);

}  // namespace jitquant::native
