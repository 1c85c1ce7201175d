// Activations that a kernel can apply by saturating, and ops that make small errors large.
#pragma once

#include "analysis/static_values.h"

namespace jitquant {

struct Bounds {
  double low = -std::numeric_limits<double>::infinity();
  double high = std::numeric_limits<double>::infinity();

  bool isRelu() const { return low == 0 && std::isinf(high); }
};

// The bounds of relu, relu6, hardtanh or clamp, if they are static.
std::optional<Bounds> boundsOf(Node* node, StaticValues& statics);

// Outside these bounds an activation is constant, to a few parts in ten thousand of its scale.
Bounds liveRangeOf(const Node* activation);

// Whether the value is the result of a layer that `isStatic`, with only clamps and exact ops since.
bool comesFromLayer(Value* value, const std::function<bool(Node*)>& isStatic);

// The activation that alone reads the op's output, if the op's kernel can take it in.
Node* fusedActivation(Node* node, StaticValues& statics);

// The output of the layer, or of the activation that its kernel takes in.
Value* fusedOutput(Node* node, StaticValues& statics);

// Whether the value soon reaches a softmax, a logarithm, a root or a divisor. There, a rounded mask
// or a rounded epsilon changes the answer outright.
bool feedsSensitiveOp(Value* value);

}  // namespace jitquant
