// Two of the kernels behind quantized::conv_transpose give wrong numbers, and a file does not choose its
// kernel. So each transposed convolution is packed in a form that reaches neither, on any CPU.
#pragma once

#include "ops/conv.h"

namespace jitquant {

// FBGEMM's direct kernel.
bool reachesDirectKernel(const Conv& conv);

// oneDNN's kernel, which the x86 engine picks for symmetric weights on a CPU with VNNI, for this CPU.
bool reachesFaultyOneDnnKernel(const Conv& conv);

// The quantized weight and the bias to pack. They have a spare output channel if reachesDirectKernel.
std::pair<Value*, Value*> safeTransposedOperands(Builder& builder, Node* node, const Conv& conv,
                                                 StaticValues& statics);

}  // namespace jitquant
