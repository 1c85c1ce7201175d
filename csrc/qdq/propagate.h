// Carries quantization through ops that need no range of their own.
//
//   exact:    f(dequantize(q))      becomes      dequantize(f(q))
//   others:   f(dequantize(q))      becomes      dequantize(quantize(f(dequantize(q)), grid from q or fixed))
#pragma once

#include "ir/aliasing.h"
#include "qdq/pairs.h"

namespace jitquant {

// Torch's finalize matches fixed patterns, and counts on propagation through a fixed set of ops.
enum class Target { TorchFinalize, OwnLowering };

class Propagator {
 public:
  Propagator(Target target, StaticValues& statics, const Aliasing& aliasing)
      : target_(target), statics_(statics), aliasing_(aliasing) {}

  // Returns the node that stands in the op's place, or null if it declined.
  Node* propagate(Node* node);

  // Every op that torch's prepare_jit leaves without an observer. Returns whether one was a scalar add or
  // mul.
  bool propagateAll(Block* block);

  // The quantized tensor that can stand in for `value`, or null.
  Value* int8Of(Value* value) const;

 private:
  Node* throughBranch(Node* branch);
  Node* throughExact(Node* node);
  Node* throughFloat(Node* node);
  bool staysInRange(Node* node, Value* quantized);
  void roundBounds(Node* clamp, Value* quantized);
  void dequantizeUses(Value* quantized, const std::vector<Use>& uses);

  Target target_;
  StaticValues& statics_;
  const Aliasing& aliasing_;
};

// Whether propagation for our own lowering made this pool read a quantized tensor, or gave this op's
// output the grid that its kernel derives.
bool isPropagated(const Node* node);

//   size(dequantize(q))      becomes      size(q)
void dropNeedlessDequantize(Graph& graph, const Aliasing& aliasing);

}  // namespace jitquant
