// The shapes that FBGEMM's convolutions are fast on, and how to get there.
#pragma once

#include "ops/conv.h"

namespace jitquant {

// Whether it has a kernel made for this shape. Other grouped shapes run slower than in float.
bool hasFastKernel(const Conv& conv);

// Whether gathering the windows of its input costs the kernel more than int8 products save.
bool gathersTooSlowly(const Conv& conv);

// Whether a 1-D convolution with this many outputs has so few channels that its int8 kernel gains nothing.
bool isNarrowLine(const Conv& conv, int64_t outputLength);

// Zero padding moves into the convolution after it, so far as that gives a faster kernel.
void absorbPadding(Graph& graph, StaticValues& statics);

}  // namespace jitquant
