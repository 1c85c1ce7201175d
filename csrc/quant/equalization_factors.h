// The factors of cross-layer equalization for one group of regions, from statistics alone.
#pragma once

#include "ir/graph.h"

namespace jitquant {

// A scaled channel has room for this many times what calibration showed of it.
constexpr double kChannelHeadroom = 2;
// Fewer values of a channel than this say too little of its range.
constexpr double kMinValuesOfChannel = 256;

// The tensors have one double for each channel.
struct ChannelBalance {
  at::Tensor shares;    // a channel's range over that of the largest channel; at least one is positive
  at::Tensor energies;  // how much of a channel's noise reaches the outputs of layers that sum over channels
  double valuesSeen = 0;  // of each channel, in calibration
  // These are a model's few output channels, which can each mean something else, such as pixels and a score.
  bool isModelOutput = false;
};

// What to divide each channel by. Empty if that would gain too little.
std::optional<at::Tensor> equalizationFactors(const ChannelBalance& balance);

}  // namespace jitquant
