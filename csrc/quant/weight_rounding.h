// How the quantizer rounds weights for the native runtime. It does better than rounding to nearest in two
// ways: int8 errors are made to cancel over the taps of each input channel, and each int4 group gets the
// scale and offset of a least-squares fit.
#pragma once

#include "runtime/packing.h"

namespace jitquant {

// `weights` is [N][K], where K is [taps][input channels]. The type is Int8 or Int4.
void roundMatrix(const float* weights, int64_t n, int64_t k, int64_t taps, runtime::WeightType type,
                 const runtime::PackedMatrix& packed);

// For a layer that multiplies in float. It has no 16-bit accumulators, so each weight gets all 8 bits.
void roundWeightOnly(const float* weights, int64_t n, int64_t k, int64_t taps,
                     const runtime::PackedMatrix& packed);

// `weights` is [channels][taps].
void roundDepthwise(const float* weights, int64_t channels, int64_t taps,
                    const runtime::PackedMatrix& packed);

}  // namespace jitquant
