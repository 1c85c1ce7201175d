// The placement for a backend that rounds for itself: a record for each layer, and no Q/DQ around
// activations.
#pragma once

#include "quant/qparam_sources.h"

namespace jitquant {

// Layers that follow their kernels get a record too, although they are still in float.
Placement recordLayers(Layers& layers, const Settings& settings, QParamSource& source, StaticValues& statics);

}  // namespace jitquant
