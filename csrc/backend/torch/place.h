// Puts Q/DQ nodes around the layers of a plan, in one walk.
//
//   y = conv(x, w).relu()      becomes      y = pair(conv(pair(x), pair(w)).relu())
//
// An input that is already a dequantized tensor gets no second pair. Float ops read exact inputs.
#pragma once

#include "backend/torch/torch_backend.h"
#include "quant/qparam_sources.h"

namespace jitquant {

// A layer whose kernel turns out not to fit its input's qparams is declined.
Placement placeQuantDequant(Program& program, Layers& layers, const Settings& settings,
                            const TorchBackend& backend, QParamSource& source, StaticValues& statics);

}  // namespace jitquant
