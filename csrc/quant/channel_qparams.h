// Per-channel qparams for a static layer's input. They cost nothing at run time: the ratios of the scales are
// folded into the weights, and the zero points into the bias.
#pragma once

#include "quant/calibration.h"

namespace jitquant {

// Channel c has the scale `scale * factors[c]`. The tensors are float32 vectors.
struct ChannelQParams {
  double scale;
  at::Tensor zeroPoints;
  at::Tensor factors;  // the same for all layers that share a weight, so that it is packed once
  at::Tensor means;    // of the channels in calibration, for bias correction
};

using InputQParams = std::unordered_map<const Layer*, ChannelQParams>;

// Layers that read one tensor get the same qparams. Those with learned qparams, or without statistics, get
// none. A per_row convolution may have just factors and means, and a weight_only one just means.
InputQParams chooseChannelQParams(const Layers& layers, Calibration& calibration, StaticValues& statics);

// [2, channels]: the minimum and maximum of each channel of a static layer's result, with headroom. Undefined
// if they are not known.
at::Tensor outputRangeOf(const Layer& layer, Calibration& calibration, StaticValues& statics);

// The channels that a linear layer or a convolution reads, and the number of dimensions after them.
std::pair<int64_t, int64_t> inputLayoutOf(Node* layer, StaticValues& statics);

}  // namespace jitquant
