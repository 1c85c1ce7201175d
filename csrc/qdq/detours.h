// Ways around faults that libtorch has once an op reads a quantized tensor.
#pragma once

#include "qdq/propagate.h"

namespace jitquant {

// Torch's finalize puts a fused op right after its last input, even outside its branch or before a list
// is filled. F.interpolate has a branch for each rank, of which all but one would then fail.
bool mustStayInPlace(Node* node, const Aliasing& aliasing);

// Notes the in-place ops whose result is not used, before their readers are pointed at it.
void markBareStatements(Graph& graph);
bool isBareStatement(const Node* node);
void unmarkBareStatements(Graph& graph);

// `quantized`, made contiguous if the op's kernel would scramble it otherwise.
Value* withSafeLayout(Node* node, Value* quantized, Target target);

}  // namespace jitquant
