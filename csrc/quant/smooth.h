// A few input channels of a linear layer are often far larger than the rest, or far off zero, and then take
// the whole grid. Each channel is centred, and its size is shared evenly with its weights.
//
//   linear(x, w, b)      becomes      linear((x - mean) / s, w * s, b + w @ mean)
//
// The norm or layer that makes x does that for nothing. Elsewhere it costs a pass over x, so it must gain
// more.
#pragma once

#include "quant/calibration.h"

namespace jitquant {

// A dynamic layer that even this leaves noisy gets one range a row, if `isOpen` says that nobody chose for
// it.
void smoothLinearInputs(Layers& layers, const std::function<bool(const Layer&)>& isOpen,
                        Calibration& calibration, StaticValues& statics);

}  // namespace jitquant
