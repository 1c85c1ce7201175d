// The steps from a placed graph to calls of the runtime, in the order in which they run.
#pragma once

#include <list>

#include "backend/native/native_graph.h"

namespace jitquant {

// layer_norm, rms_norm and x * rsqrt(mean(x * x) + eps) become calls.
void callNorms(NativeGraph& native);
// The `affine` argument of a norm. `offsets` may be null.
Value* insertAffine(Builder& builder, Value* gains, Value* offsets);

// scaled_dot_product_attention and softmax(q @ k.T * scale + mask) @ v become calls. Repeated heads are not
// copied.
void callAttention(NativeGraph& native);

// x * cos + cat(-x[half:], x[:half]) * sin      becomes a call.
void callRotations(NativeGraph& native);

// A linear layer whose packed weight a table could read in place of its own.
struct Head {
  Value* matrix;  // in float, as it is packed
  Value *packed, *channels;
  int64_t outputs, inputs;
  Value* inputScale;  // if the layer is static; it is part of the scales in `channels`
};

// Linear, convolutional and recurrent layers become calls from floats to floats.
void callLayers(NativeGraph& native, std::vector<Head>& heads);
// A table may be tied to a head in any method.
void callTables(std::list<NativeGraph>& graphs, const std::vector<Head>& heads, StaticValues& statics);

// A convolution takes in the padding before it, and a linear layer the norm and the scaling of channels.
void fillPrologues(NativeGraph& native);

// Calls take in the activations, sums and products after them. Pools and the like that read them become
// calls.
void fillEpilogues(NativeGraph& native);

// A result that only calls read is rounded by its maker. Others lie as is best for their readers.
void handOverInt8(NativeGraph& native);

}  // namespace jitquant
