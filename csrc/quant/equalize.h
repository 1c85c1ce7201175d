// Cross-layer equalization. With per-tensor qparams, a channel with small values uses few of the 256
// quantized values. Such channels are scaled up, and the convolutions on either side take the factors into
// their weights.
//
//   conv(relu(conv(x, w1)), w2)      becomes      conv(relu(conv(x, w1 / f)), w2 * f)
//
// An op that does not commute with a factor, such as SiLU, gets a multiplication before and after it.
#pragma once

#include "quant/calibration.h"

namespace jitquant {

// Static layers get probes for the scaled tensors.
void equalizeChannels(Layers& layers, Calibration& calibration, StaticValues& statics);

// Takes a layer's output back to its own units, and cuts off what the activation behind it ignores.
std::function<Value*(Builder&, Value*)> asReadersSeeIt(const Layer& layer, StaticValues& statics);

}  // namespace jitquant
