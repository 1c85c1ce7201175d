// The limits of the int8 kernels, as the op table's guards.
#pragma once

#include "ir/static_values.h"

namespace jitquant {

Reason guardLinear(Node* node, StaticValues& statics);
Reason guardConv(Node* node, StaticValues& statics);
Reason guardRecurrent(Node* node, StaticValues& statics);
Reason guardCell(Node* node, StaticValues& statics);
Reason guardEmbedding(Node* node, StaticValues& statics);
Reason guardBag(Node* node, StaticValues& statics);
Reason guardAlpha(Node* node, StaticValues& statics);
Reason guardBatchNorm(Node* node, StaticValues& statics);
Reason guardInstanceNorm(Node* node, StaticValues& statics);
Reason guardPool(Node* node, StaticValues& statics);
Reason guardDropout(Node* node, StaticValues& statics);
Reason guardPad(Node* node, StaticValues& statics);
Reason guardLine(Node* node, StaticValues& statics);
Reason guardMean(Node* node, StaticValues& statics);
Reason guardSlope(Node* node, StaticValues& statics);

// Limits that depend on how a weighted op is quantized.
Reason guardFloat16(Node* node, StaticValues& statics);
Reason guardAsymmetricWeight();

bool engineIs(at::QEngine engine);

// The float weight behind its Q/DQ pair or float16 mark, if it has one.
Value* floatWeight(Value* weight);

}  // namespace jitquant
