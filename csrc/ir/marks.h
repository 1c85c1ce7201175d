// What a pass declares of a call that it has inserted, for static values to take on trust.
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

}  // namespace jitquant
