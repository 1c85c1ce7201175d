// What several passes need.
#pragma once

#include "backend/native/passes/passes.h"

namespace jitquant::native {

// The operand's value, or a new constant.
Value* materialize(const Operand& operand, Builder& builder);

// [2, width]: gains, then offsets. `offsets` may be null.
Value* insertAffine(Builder& builder, Value* gains, Value* offsets);

// For a torch op whose first input is an image that a native op made: the image's spatial dimensions.
Match<int64_t> matchImageInput(Node* node, NativeGraph& graph);

// A native op with an epilogue that reads a tensor, and the port through which it does.
struct Reader {
  EpilogueOp* op;
  Port* port;
};

// Empty unless the use is such a reader, and counts the same spatial dimensions as the producer. It then
// takes NHWC and uint8.
std::optional<Reader> readerAt(const Use& use, const EpilogueOp& producer, const NativeGraph& graph);

// The uses that read more than the shape.
std::vector<Use> dataUses(Value* value);

struct FoundUpsampling {
  runtime::Resampling mode;
  Operand sizes;
  bool sizesAreFactors;
};

// Only the arguments of an op of Family::Upsample.
Match<FoundUpsampling> matchUpsampling(Node* node, NativeGraph& graph);
ResizeOp& insertResize(Node* before, Value* image, const FoundUpsampling& found, NativeGraph& graph);

}  // namespace jitquant::native
