// Adding a number to a quantized tensor, and multiplying it by one. The kernels derive the output's grid.
#pragma once

#include "qdq/propagate.h"

namespace jitquant {

// Why the kernel would not be right for this op on `quantized`.
Reason guardScalar(Node* node, Value* quantized, Target target, StaticValues& statics);

// The grid that the kernel will give the output. The op's number is rounded as the kernel rounds it.
QParamValues scalarQParams(Builder& builder, Node* node, Value* quantized, StaticValues& statics);

// For torch's finalize. Returns the node that stands in the op's place.
Node* avoidFaultyScalarKernels(Node* node, Value* quantized, StaticValues& statics);

}  // namespace jitquant
