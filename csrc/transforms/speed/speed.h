// Float rewrites that only serve speed. They come after the plan, so the layers keep their names. A layer
// whose work another has taken over is left without a node. None changes a result by more than rounding.
#pragma once

#include "layers/layer.h"
#include "transforms/speed/strides.h"

namespace jitquant {

// A 1-D convolution spends longer setting up than on a few outputs, as in streaming audio. There it
// becomes an im2col GEMM, which is right at any length. So does each that the plan makes dynamic.
void multiplyShortConvs(Layers& layers, StaticValues& statics);

// The query, key and value of one input come from one kernel call, which quantizes that input once.
void mergeProjections(Layers& layers, StaticValues& statics);

// Dropout in eval mode, slices of everything, and numbers that the tracer passed through a tensor.
void removeIdleOps(Graph& graph, StaticValues& statics);

// An attention mask that several layers share is converted once, or dropped if it hides nothing.
void simplifySharedMasks(Graph& graph, StaticValues& statics);

// softmax(q @ k * scale + mask) @ v      becomes, on long sequences,      scaled_dot_product_attention
void fuseAttention(Graph& graph, StaticValues& statics, const TakesAnyStrides& kernels);

}  // namespace jitquant
