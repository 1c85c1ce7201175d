// Rewrites that only serve speed. They come after the plan, so the layers keep their names. Only fusing a
// residual, which saves one int8 rounding, changes a result by more than float rounding.
#pragma once

#include "ir/aliasing.h"
#include "observe/calibration.h"

namespace jitquant {

// Before Q/DQ. A layer whose work another has taken over is left without a node.
void tuneLayers(Layers& layers, const Calibration& calibration, StaticValues& statics);

// After lowering, on the kernels and the float ops between them.
void tuneLowered(Program& program);

// A 1-D convolution spends longer setting up than on a few outputs, as in streaming audio. There it
// becomes a matrix product, which is right at any length. So does each that the plan makes dynamic.
void multiplyShortConvs(Layers& layers, const Calibration& calibration, StaticValues& statics);

// linear(x, w) * c      becomes      linear(x, w * c)
void foldFactors(Layers& layers, StaticValues& statics);

// The query, key and value of one input come from one kernel call, which quantizes that input once.
void mergeProjections(Layers& layers, StaticValues& statics);

// Dropout in eval mode, slices of everything, and numbers that the tracer passed through a tensor.
void removeIdleOps(Graph& graph, StaticValues& statics);

// An attention mask that several layers share is converted once, or dropped if it hides nothing.
void simplifySharedMasks(Graph& graph, StaticValues& statics);

// softmax(q @ k * scale + mask) @ v      becomes, on long sequences,      scaled_dot_product_attention
void fuseAttention(Graph& graph, StaticValues& statics);

// A float activation after an int8 1-D convolution runs in the kernel's own channels-last order.
void keepChannelsLast(Graph& graph, StaticValues& statics);

// A convolution makes its input channels-last. For an image, a channel shuffle does that six times as fast.
void interleaveImages(Graph& graph, StaticValues& statics);

// A global average pool calls the pooling kernel, which suits channels-last memory better than `mean`.
void poolChannelsLast(Graph& graph);

// For the onednn engine, a convolution adds the residual itself.
void fuseResiduals(Graph& graph, StaticValues& statics);

// An activation overwrites a kernel's result that nothing else reads.
void activateInPlace(Graph& graph);

}  // namespace jitquant
