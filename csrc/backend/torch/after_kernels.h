// Rewrites of a lowered graph that suit the float ops to the memory order of torch's kernels.
#pragma once

#include "analysis/static_values.h"
#include "backend/torch/batch.h"

namespace jitquant {

// A float activation after an int8 1-D convolution runs in the kernel's own NHWC order.
void keepChannelsLast(Graph& graph, const BatchChecks& checks, StaticValues& statics);

// A convolution makes its input NHWC. For an image, a channel shuffle does that six times as fast.
void interleaveImages(Graph& graph, const BatchChecks& checks, StaticValues& statics);

// A global average pool calls the pooling kernel, which suits NHWC memory better than `mean`.
void poolChannelsLast(Graph& graph);

// An activation overwrites a kernel's result that nothing else reads.
void activateInPlace(Graph& graph, const BatchChecks& checks);

}  // namespace jitquant
