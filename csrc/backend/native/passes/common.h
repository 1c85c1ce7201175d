// What several passes need.
#pragma once

#include "backend/native/passes/passes.h"

namespace jitquant::native {

// The operand's value, or a new constant.
Value* materialize(const Operand& operand, Builder& builder);

// [2, width]: gains, then offsets. `offsets` may be null.
Value* insertAffine(Builder& builder, Value* gains, Value* offsets);

// `count` of the columns of [2, channels] qparams, from `first` on; all of them if `count` is 0.
Value* insertQParamSlice(Value* table, int64_t first, int64_t count, Builder& builder);

// What any of torch's ops on `image` needs to become a native op.
Match<bool> matchImageOp(Node* node, Value* image, NativeGraph& graph);

// The dimensions after the channels, for an op that takes dimension 1 for them: by the rank, or by the native
// op that made the image.
std::optional<int64_t> spatialDimsOf(Value* image, NativeGraph& graph);

// False if one of the two is known to be broadcast to the other.
bool mayHaveSameSizes(Value* first, Value* second, NativeGraph& graph);

// Whether it is proved to have at least two dimensions.
bool isMatrix(Value* value, NativeGraph& graph);

// What `value` is the transpose of, in its last two dimensions; else null.
Value* untransposed(Value* value, NativeGraph& graph);

// Whether any other node between the first and the last of these, which are in one block and in program
// order, may write to a tensor.
bool mayWriteAmong(const std::vector<Node*>& steps);

// The uses that read more than the shape.
std::vector<Use> dataUses(Value* value);

struct FoundUpsampling {
  runtime::Resampling mode;
  int64_t spatialDims;
  Operand sizes;
  bool sizesAreFactors = false;
  std::vector<double> fractionalFactors = {};
};

bool isUpsampling(Node* node);
// Judges only the arguments of such an op.
Match<FoundUpsampling> matchUpsampling(Node* node, NativeGraph& graph);
ResizeOp& insertResize(Node* before, Value* image, const FoundUpsampling& found, NativeGraph& graph);

}  // namespace jitquant::native
