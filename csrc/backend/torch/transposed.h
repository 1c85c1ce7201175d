// Two of the kernels behind quantized::conv_transpose give wrong numbers, and a file does not choose its
// kernel. So each transposed convolution is packed in a form that reaches neither, on any CPU.
#pragma once

#include "layers/placement.h"
#include "ops/conv.h"

namespace jitquant {

// FBGEMM's direct kernel.
bool reachesDirectKernel(const Conv& conv);

// oneDNN's kernel, which the x86 engine picks for symmetric weights on a CPU with VNNI, would be wrong.
bool mayReachFaultyOneDnnKernel(const Conv& conv);

// The quantized weight and the bias to pack. They have a spare output channel if reachesDirectKernel.
std::pair<Value*, Value*> safeTransposedOperands(Builder& builder, const RoundedWeight& rounded, Value* bias,
                                                 const Conv& conv, StaticValues& statics);

}  // namespace jitquant
