// Adding a number to a quantized tensor, and multiplying it by one. The kernels derive the output's qparams.
#pragma once

#include "quant/pairs.h"

namespace jitquant {

// Why no kernel would be right for this op, whatever its input's qparams.
Reason guardScalarValue(Node* node, StaticValues& statics);

// Why the output's qparams cannot be derived from those of `quantized`, or would be too coarse.
Reason guardScalar(Node* node, Value* quantized, StaticValues& statics);

bool isScalarSum(Node* node);

// The qparams that the kernel will give the output. The op's number is rounded as the kernel rounds it.
QParamValues scalarQParams(Builder& builder, Node* node, Value* quantized, StaticValues& statics);

}  // namespace jitquant
