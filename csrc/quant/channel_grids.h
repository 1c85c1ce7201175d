// A grid for each channel of a static layer's input. The scales cost nothing when the model runs: the weights
// take in how they differ, and the bias the zero points.
#pragma once

#include "quant/calibration.h"

namespace jitquant {

// See ChannelQParams.
struct ChannelGrid {
  double scale;
  at::Tensor zeroPoints, factors, means;
};

using ChannelGrids = std::unordered_map<const Layer*, ChannelGrid>;

// Layers that read one tensor get one grid. Those with learned grids, or without statistics, get none.
ChannelGrids chooseChannelGrids(const Layers& layers, Calibration& calibration, StaticValues& statics);

// The ends of each channel of a static layer's result, with headroom; undefined if they are not known.
at::Tensor outputRangeOf(const Layer& layer, Calibration& calibration, StaticValues& statics);

// The channels that a linear layer or a convolution reads, and the number of dimensions after them.
std::pair<int64_t, int64_t> inputLayoutOf(Node* layer, StaticValues& statics);

}  // namespace jitquant
