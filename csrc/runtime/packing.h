// Rounds float weights, and lays them out as the kernels read them. The result is the same on every CPU.
#pragma once

#include "runtime/check.h"
#include "runtime/format.h"

namespace jitquant::runtime {

// Each of these has a scale and a sum for each output: see ChannelRow.
struct PackedMatrix {
  uint8_t* bytes;
  float *scales, *sums;
};

// `weights` is [outputs][depth], and finite. Of every eight inputs, those at 0, 1, 4 and 5 make a quad, and
// so do the others. With 8 bits, neither a quad's positive levels nor its negative ones add up to more than
// 128, so that their products with any activations fit 16 bits. The depth of a convolution is
// [taps][channels].
void packMatrix(const float* weights, int64_t outputs, int64_t depth, WeightType type,
                const PackedMatrix& packed, int64_t taps = 1);

// From [channels][taps] to int8 [taps][channels].
void packDepthwise(const float* weights, int64_t channels, int64_t taps, const PackedMatrix& packed);

void packTableRow(const float* values, int64_t width, WeightType type, uint8_t* row);

}  // namespace jitquant::runtime
