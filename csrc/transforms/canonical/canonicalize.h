// Float rewrites that give each layer the one spelling that the op table knows. None changes a result
// by more than float rounding.
#pragma once

#include "analysis/static_values.h"
#include "transforms/canonical/learned_qparams.h"

namespace jitquant {

// All of the rewrites below, on a flat program.
LearnedRanges canonicalize(Program& program, bool liftsLineUpsampling);

// A layer whose weight is not float32, or is cast to its input's dtype, computes in float32 between two
// casts. Casts between such layers cancel.
//
//   conv(relu(conv(x, w1)), w2)      becomes      conv(relu(conv(x.float(), w1.float())), w2.float()).half()
bool computeInFloat32(Graph& graph, StaticValues& statics);

// conv(x, w) / a + b      becomes      conv(x, w / a, b), as quantization-aware training spells a batch norm.
void foldChannelFactors(Graph& graph, StaticValues& statics);

// The fused attention and encoder-layer ops become their linear layers. Returns whether there were any.
bool decomposeAttention(Graph& graph);

// weight.split([n, 2 * n]), with n from an input's shape, can only mean thirds. Traced attention has these.
void resolveWeightSplits(Graph& graph, StaticValues& statics);

// parts = []; parts.append(a); cat(parts)   becomes   cat([a])
void foldListAppends(Graph& graph);

// matmul, mm and addmm with a static right operand become linear; recurrent weights become a literal list.
void unifyLayers(Graph& graph, StaticValues& statics);

// An einsum of two tensors becomes a matmul between permutes, or a linear layer if one of them is a weight.
// baddbmm becomes bmm and a sum. It is not part of `canonicalize`, as the drop-in functions keep torch's
// layers.
void unifyMatmuls(Graph& graph, StaticValues& statics);

// In float, nn.MultiheadAttention with batch_first gives a contiguous result from its fused op, which flatten
// has replaced by the path that ends in a transposition.
void keepAttentionContiguous(Graph& graph, const Module& root);

// padding="same" and "valid" become numbers, with an explicit pad if they are one-sided.
void resolveStringPadding(Graph& graph, StaticValues& statics);

// 1-D upsampling becomes 2-D upsampling of one row.
void liftLineUpsampling(Graph& graph);

// conv then batch norm becomes one conv. A batch norm that stays gets the weight and bias its kernel needs.
void foldBatchNorm(Graph& graph, StaticValues& statics);

// An activation moves up to its layer, past checks of the layer's shape, so that the two can fuse.
void hoistActivations(Graph& graph, StaticValues& statics);

}  // namespace jitquant
