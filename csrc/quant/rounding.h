// The tuned scales of weights, for torch's kernels and for `weight_only`. See also weight_rounding.h.
#pragma once

#include "observe/observer.h"
#include "observe/probe.h"
#include "ops/conv.h"

namespace jitquant {

// Symmetric scales for each output channel. AVX2 adds products of an activation and a weight in pairs, in
// 16 bits. These scales keep any two weights of a row within 128 together, so that such an accumulator cannot
// saturate: 7 bits in general, and up to 8 where one weight stands out.
QParams pairSafeRows(const at::Tensor& weight);

// Scales that use all 8 bits, for a weight that no integer kernel reads.
QParams fullRangeRows(const at::Tensor& weight);

// The scales of a weight whose rows are each symmetrically quantized to int8 already, as training can leave
// them.
std::optional<QParams> existingRowScales(const at::Tensor& weight);

// The mean error that rounding adds to each output channel of a convolution, given the mean of each input
// channel.
at::Tensor meanRoundingError(const at::Tensor& weight, const at::Tensor& scale, const SeenChannels& input,
                             const Conv& conv);

}  // namespace jitquant
