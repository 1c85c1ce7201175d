// The passes over a native graph. Each is one file. It matches read-only, and then edits typed ops or
// declines with a reason (see graph/match.h).
#pragma once

#include "backend/native/graph/graph.h"

namespace jitquant::native {

// Simplify: formulas in torch's ops become one native op each, and needless copies go.

// layer_norm, rms_norm and x * rsqrt(mean(x * x) + eps).
void raiseNorms(NativeGraph& graph);
// Attention whose scores pass through a branch becomes one formula in each arm.
void moveAttentionIntoBranches(NativeGraph& graph);
// v @ softmax(s).T gets the usual order.
void untransposeAttention(NativeGraph& graph);
// scaled_dot_product_attention and softmax(q @ k.T * scale + mask) @ v.
void raiseAttention(NativeGraph& graph);
// x * cos + cat(-x[half:], x[:half]) * sin, and its other spellings.
void raiseRope(NativeGraph& graph);
// Key and value heads that are repeated for several query heads are not copied.
void shareKeyHeads(NativeGraph& graph);
// The `cat` that extends a KV cache joins its attention op, or else appends in place. One of the two runs.
void fuseCacheIntoAttention(NativeGraph& graph);
void appendCachesInPlace(NativeGraph& graph);
// Any other product of two activations.
void raiseMatmuls(NativeGraph& graph);
// A gather along the last dimension. A product before it computes only the columns that it may pick.
void raiseGathers(NativeGraph& graph);
// Ops that take any strides read the input of a `contiguous`.
void skipContiguous(NativeGraph& graph);

// Fuse.

// Padding becomes part of the convolution after it.
void fusePadding(NativeGraph& graph);
// A gain for each channel joins the norm before it, or becomes a norm op if only linear layers read it.
void fuseChannelScaling(NativeGraph& graph);
// A norm op becomes the prologue of the linear layers that read it.
void fuseNormIntoLinear(NativeGraph& graph);
// Applies the patterns below to each node, in program order, so that the result of one can feed the next.
void fuseEpilogues(NativeGraph& graph);

// PReLU and GLU become pointwise ops.
void spellChannelActivations(NativeGraph& graph);
// Each formula of pointwise ops that is left becomes one program.
void raisePointwise(NativeGraph& graph);
// Softmax, sums, means and extremes.
void raiseReductions(NativeGraph& graph);
// A cat that starts with all parts of an earlier one extends that, and none has more parts than its op takes.
void nestCats(NativeGraph& graph);
// A chain of reshapes, permutations and rolls becomes one copy.
void raiseRearrangements(NativeGraph& graph);

// The patterns of fuseEpilogues. Each returns the op that now does the node's work, or null.

// A sum or product of two tensors joins the epilogue of one of them, or becomes an elementwise op.
EpilogueOp* fuseBinary(Node* node, NativeGraph& graph);
// A pointwise op joins the epilogue of an op that makes one of its operands, or becomes an elementwise op.
EpilogueOp* fuseProgram(Node* node, NativeGraph& graph);
// These become ops wherever they stand, unless their tensors are small and torch made them.
EpilogueOp* raisePool(Node* node, NativeGraph& graph);  // also adaptive pools, and a mean over the image
EpilogueOp* raiseUpsampling(Node* node, NativeGraph& graph);
EpilogueOp* raiseGroupNorm(Node* node, NativeGraph& graph);  // also batch and instance norms
EpilogueOp* raiseShuffle(Node* node, NativeGraph& graph);
EpilogueOp* raiseCat(Node* node, NativeGraph& graph);
// The branches of a scripted F.interpolate. The op stands after them, and what is left of them only raises.
EpilogueOp* raiseInterpolate(Node* branch, NativeGraph& graph);
// The activation that alone reads the op's result, however the model spells it.
void fuseActivation(EpilogueOp& op, NativeGraph& graph);

// Layouts and edges. They depend on which readers are native, so they come after fusion.

// A result is NHWC if its readers are native ops, or move its channels last.
void assignLayouts(NativeGraph& graph);
// A result that only native ops read is requantized by its producer, if there are qparams for it.
void quantizeEdges(NativeGraph& graph);
// The layers after a cat take the qparams that its parts have.
void shareCatQParams(NativeGraph& graph);
// Ops write straight into the result of the cat that reads them.
void placeCatParts(NativeGraph& graph);
// Expand, depthwise and project become one call, which runs them band by band.
void fuseConvBlocks(NativeGraph& graph);

// Last, as it adds branches: a pad or a repeat by computed amounts is passed over if it changes nothing.
void skipIdleCopies(NativeGraph& graph);
// Likewise: the relative shift of attention scores is a view, where the sizes allow.
void viewRelativeShifts(NativeGraph& graph);

}  // namespace jitquant::native
