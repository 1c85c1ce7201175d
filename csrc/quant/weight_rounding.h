// How the quantizer rounds weights for the native runtime. It does better than rounding to nearest: later
// int8 weights make up for the errors of earlier ones, and each int4 group gets the scale and offset of a
// least-squares fit.
#pragma once

#include "runtime/packing.h"

namespace jitquant {

// Which weights of a convolution make up for the rounding error of another; see error_feedback.h.
struct ErrorFeedback {
  struct Axis {
    int64_t taps = 1;
    float correlation = 0;  // of the inputs at one tap and the next
  };

  // The input channels form blocks, and an error stays within its block.
  int64_t channels, blockWidth;
  // [channel][channel of its block]: the share of the first one's error that goes to the second. Each has 1
  // for itself, and 0 for earlier ones.
  std::vector<float> shares;
  std::array<Axis, 3> axes = {};  // depth, height and width
};

// `weights` is [N][K], where K is [taps][input channels]. The type is Int8 or Int4. Without `feedback`, int8
// errors are made to cancel over the taps of each input channel.
void roundMatrix(const float* weights, int64_t n, int64_t k, int64_t taps, runtime::WeightType type,
                 const runtime::PackedMatrix& packed, const ErrorFeedback* feedback = nullptr);

// For a layer that multiplies in float. It has no 16-bit accumulators, so each weight gets all 8 bits.
void roundWeightOnly(const float* weights, int64_t n, int64_t k, int64_t taps,
                     const runtime::PackedMatrix& packed, const ErrorFeedback* feedback = nullptr);

// `weights` is [channels][taps].
void roundDepthwise(const float* weights, int64_t channels, int64_t taps,
                    const runtime::PackedMatrix& packed);

}  // namespace jitquant
