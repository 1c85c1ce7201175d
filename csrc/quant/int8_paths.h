// Where an op can do without a range of its own. These only look; the two propagations act on them.
#pragma once

#include "analysis/aliasing.h"
#include "quant/pairs.h"

namespace jitquant {

// The quantized tensor that can stand in for `value`, or null.
Value* int8Of(Value* value, const Aliasing& aliasing);

// Whether the op has a row in the table, and nothing changes its results later.
bool hasStableResults(Node* node, const Aliasing& aliasing);

// For an output of an `if`: what each arm returns for it, if all of those can be int8. Else empty.
std::vector<Use> int8Returns(Value* output, const Aliasing& aliasing);

// For an exact op: its activations, if it can take them all as int8. Else empty.
std::vector<Use> int8Operands(Node* node, const Aliasing& aliasing);

// The outputs of an exact op that hold its input's values. The second one of max, min and sort has indices.
c10::ArrayRef<Value*> valueOutputs(Node* node);

// False for a clamp whose bounds do not suit the qparams of `quantized`.
bool staysInRange(Node* node, Value* quantized, StaticValues& statics);

}  // namespace jitquant
