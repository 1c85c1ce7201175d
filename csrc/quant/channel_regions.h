// The tensors around convolutions whose channels can all be scaled by one set of factors, since the ops
// between them let a positive factor pass. Nothing is changed.
#pragma once

#include "layers/layer.h"

namespace jitquant {

struct ChannelRegion {
  int64_t channels = 0, spatialDims = 0;
  std::vector<Value*> values;
  std::vector<Node*> producers, consumers;  // convolutions, which take the factors into their weights
  std::vector<Use> entries, exits;          // where other ops meet it, so that a product is needed
  bool canBeScaled = true;
};

// One for each input and output of a convolution, each once.
std::vector<ChannelRegion> findChannelRegions(Layers& layers, StaticValues& statics);

// The gains of each channel, in a form that refuses an input with other channels, as its layer would have.
Value* gainsFor(Builder& builder, Value* gains, Value* input);

}  // namespace jitquant
