// Replaces Q/DQ forms by int8 kernels, in one walk driven by the op table.
//
//   quantize(relu(conv(dequantize(q), pair(w))))      becomes      conv_relu(q, prepack(quantize(w)))
//
// Packing is left in the graph as a static computation, to be folded or handed to the device.
#pragma once

#include "plan/layers.h"

namespace jitquant {

// Layers that are in float are left alone. The others get their kernel's name, or are declined.
// Their nodes are gone afterwards.
void lower(Program& program, Layers& layers, StaticValues& statics);

}  // namespace jitquant
