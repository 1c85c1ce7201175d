// The op table's guards. They hold for every backend.
#pragma once

#include "analysis/static_values.h"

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
Reason guardDivisor(Node* node, StaticValues& statics);
Reason guardDropout(Node* node, StaticValues& statics);
Reason guardPad(Node* node, StaticValues& statics);
Reason guardMean(Node* node, StaticValues& statics);
Reason guardSlope(Node* node, StaticValues& statics);

// Whether an argument is None at every call. One that the op's schema lacks, and so is null, counts too.
bool isNone(Value* argument, StaticValues& statics);

double largestMagnitude(const at::Tensor& tensor);

// The float weight behind its Q/DQ pair or float16 mark, if it has one.
Value* floatWeight(Value* weight);

}  // namespace jitquant
