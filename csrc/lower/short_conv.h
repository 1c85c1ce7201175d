// A float 1-D convolution spends longer setting up than on a few outputs, as in streaming audio. There it
// becomes a matrix product, which is right at any length.
#pragma once

#include "observe/calibration.h"

namespace jitquant {

void multiplyShortFloatConvs(Layers& layers, const Calibration& calibration, StaticValues& statics);

}  // namespace jitquant
