// SmoothQuant with alpha 0.5, and a shift. A few input channels of a linear layer are often far larger than
// the rest, or far off zero, and then decide the qparams. Each channel is centred, and its size is shared
// evenly with its weights.
//
//   linear(x, w, b)      becomes      linear((x - mean) / s, w * s, b + w @ mean)
//
// The shift and the scale fold into the norm or layer that makes x, if there is one. Otherwise they cost a
// pass over x, and must gain more.
#pragma once

#include "quant/calibration.h"

namespace jitquant {

// A dynamic layer that even this leaves noisy gets per-token qparams, if `isOpen` says that nobody chose for
// it. For the `small` layers, a pass of its own is costly even beside a float product.
void smoothLinearInputs(Layers& layers, const std::function<bool(const Layer&)>& isOpen,
                        const std::set<const Layer*>& small, Calibration& calibration, StaticValues& statics);

}  // namespace jitquant
