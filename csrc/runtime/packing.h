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

constexpr int64_t packedBytes(int64_t outputs, int64_t depth, int64_t bits) {
  if (bits == 32) return divideUp(outputs, kPanel) * depth * kPanel * 4;
  return divideUp(outputs, kPanel) * (bits == 4 ? divideUp(depth, kGroup) * kGroupBytes
                                                : divideUp(depth, kDepthStep) * kDepthStep * kPanel);
}

// Where the 8-bit weight of an output and an input lies in its matrix.
constexpr int64_t packedOffset(int64_t output, int64_t input, int64_t depth) {
  return output / kPanel * packedBytes(kPanel, depth, 8) + (input / 4 * kPanel + output % kPanel) * 4 +
         input % 4;
}

// `weights` is [outputs][depth], and finite. Of every eight inputs, those at 0, 1, 4 and 5 make a quad, and
// so do the others. With 8 bits, neither a quad's positive levels nor its negative ones add up to more than
// 128, so that their products with any activations fit 16 bits. The depth of a convolution is
// [taps][channels].
void packMatrix(const float* weights, int64_t outputs, int64_t depth, int64_t bits,
                const PackedMatrix& packed, int64_t taps = 1);

// From [channels][taps] to int8 [taps][channels].
void packDepthwise(const float* weights, int64_t channels, int64_t taps, const PackedMatrix& packed);

constexpr int64_t tableRowBytes(int64_t width, int64_t bits) {
  return divideUp(width * bits, 8) + kRowTrailerBytes;
}

void packTableRow(const float* values, int64_t width, int64_t bits, uint8_t* row);

}  // namespace jitquant::runtime
