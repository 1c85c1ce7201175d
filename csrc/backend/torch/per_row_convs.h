// torch has no convolution that chooses qparams as it runs, so a per_row one becomes a linear layer on its
// im2col rows. For a pointwise convolution, those are a view of its NHWC input.
//
//   conv(x, w)      becomes      nchw(linear(cat([nhwc(x)[tap] for tap in window], -1), nhwc(w).flatten(1)))
#pragma once

#include "layers/layer.h"

namespace jitquant {

void multiplyPerRowConvs(Layers& layers, StaticValues& statics);

}  // namespace jitquant
