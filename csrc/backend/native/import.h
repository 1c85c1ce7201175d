// The first stage of the native backend: each planned layer becomes a native op from floats to floats.
#pragma once

#include "backend/native/activations.h"
#include "backend/native/graph/graph.h"
#include "ops/conv.h"

namespace jitquant::native {

// With `takesFloatLayers`, so does each linear layer and convolution that stays in float or is `weight_only`,
// if the runtime can run it. Any other `weight_only` layer stays torch's op, and its int8 weight is widened.
void importLayers(NativeGraph& graph, const ActivationPlacement& placement, bool takesFloatLayers);

runtime::Geometry geometryOf(const Conv& conv);

}  // namespace jitquant::native
