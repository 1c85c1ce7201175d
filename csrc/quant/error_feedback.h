// GPTQ for convolutions: weights are rounded one by one, and each error is made up for by the later weights
// whose inputs vary with its own. This file finds the shares; weight_rounding.h applies them.
//
// The second moments of a window are modelled as those of its channels, times a correlation that falls by a
// constant factor from each tap to the next. So no matrix is larger than a block of channels.
#pragma once

#include "ops/conv.h"
#include "quant/calibration.h"
#include "quant/weight_rounding.h"
#include "runtime/geometry.h"

namespace jitquant {

// Whether it is a 2-D or 3-D convolution that is neither grouped nor transposed, with weights that training
// has not rounded.
bool takesErrorFeedback(const Layer& layer, StaticValues& statics);

using InputCovariances = std::unordered_map<const Layer*, Covariance>;

// Layers that share a weight get the covariance of all their inputs, as it is rounded once.
InputCovariances inputCovariancesOf(const Layers& layers, const Calibration& calibration,
                                    StaticValues& statics);

// For weights that meet each input channel divided by its factor.
ErrorFeedback errorFeedbackFor(const Covariance& input, const at::Tensor& factors,
                               const runtime::Geometry& geometry);

}  // namespace jitquant
