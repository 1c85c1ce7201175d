// What a pass declares of a call that it has inserted, for later stages to take on trust.
#pragma once

#include "ir/graph.h"

namespace jitquant {

// The call is static although it cannot run yet: the device computes it when it quantizes.
Value* markDeferred(Value* call);
bool isMarkedDeferred(const Node* node);

// The call is pure, and puts a weight into the form that a kernel reads. Equal calls share their result,
// unless their `variant` differs.
Value* markPacking(Value* call, const std::string& variant = "");
std::optional<std::string> packingVariant(const Node* node);

// The call widens a stored weight, so it must stay in the file although its result never changes.
Value* markUnpacking(Value* call);
bool isMarkedUnpacking(const Node* node);

// The call is a float32 product whose result has the shape of its first operand, so it may overwrite that.
Value* markChannelScaling(Value* call);
bool isMarkedChannelScaling(const Node* node);

// The call was no layer in older releases, so it is numbered after those that were; see Op::generation.
Value* markGeneration(Value* call, int generation);
int markedGeneration(const Node* node);

}  // namespace jitquant
