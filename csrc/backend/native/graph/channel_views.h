// Views of a native op's result that keep its channels apart, such as `permute`, `flatten` and `chunk`. They
// only change strides, so an NHWC or uint8 tensor can pass through them to the next op.
#pragma once

#include "backend/native/graph/graph.h"

namespace jitquant::native {

struct ChannelView {
  EpilogueOp* producer;
  int64_t dimsAfter;  // the view's dimensions after its channels
  // If `count` is not 0, the view has only that many of the producer's channels, from `first` on.
  int64_t first = 0, count = 0;
  bool isCropped = false;  // it may lack some of the positions
};

// Empty unless the value is the result of an op with an epilogue, or such a view of one.
std::optional<ChannelView> channelViewOf(Value* value, NativeGraph& graph);

// The size of the dimension that has `dimsAfter` more after it; 0 if that is not known.
int64_t channelsOf(Value* value, int64_t dimsAfter, NativeGraph& graph);

// A use that reads the values of an op's result, directly or through such views.
struct ChannelUse {
  Use use;
  ChannelView view;
  // Set if the user is a native op that counts the same dimension as its channels.
  EpilogueOp* reader = nullptr;
  Port* port = nullptr;
};

std::vector<ChannelUse> channelUsesOf(EpilogueOp& producer, NativeGraph& graph);

}  // namespace jitquant::native
