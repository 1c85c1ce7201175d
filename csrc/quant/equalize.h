// One grid serves all channels of a tensor, so those with small values get few of its levels. They are scaled
// up, and the convolutions on either side take the factors into their weights.
//
//   conv(relu(conv(x, w1)), w2)      becomes      conv(relu(conv(x, w1 / f)), w2 * f)
//
// Where an op lets no factor pass, as SiLU, a product stands before and after it.
#pragma once

#include "quant/calibration.h"

namespace jitquant {

// Static layers get probes for the scaled tensors.
void equalizeChannels(Layers& layers, Calibration& calibration, StaticValues& statics);

// Takes a layer's output back to its own units, and cuts off what the activation behind it ignores.
std::function<Value*(Builder&, Value*)> asReadersSeeIt(const Layer& layer, StaticValues& statics);

}  // namespace jitquant
