// A float convolution among int8 ones gets NHWC weights. It then writes NHWC as they do, so the pool or sum
// after it takes its fast kernel, and neither its weights nor its result are transposed at each call.
#pragma once

#include "analysis/static_values.h"

namespace jitquant {

// For a lowered program.
void runFloatConvsChannelsLast(Program& program, StaticValues& statics);

}  // namespace jitquant
