// The first stage of the native backend: each planned layer becomes a native op from floats to floats.
#pragma once

#include "backend/native/activations.h"
#include "backend/native/graph/graph.h"
#include "ops/conv.h"

namespace jitquant::native {

// A `weight_only` layer stays torch's op, and gets an int8 weight that is widened for it.
void importLayers(NativeGraph& graph, const ActivationPlacement& placement);

runtime::Geometry geometryOf(const Conv& conv);

}  // namespace jitquant::native
