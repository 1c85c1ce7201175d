// Where int8 tensors can flow in a graph, given the layers that are static.
#pragma once

#include "ir/aliasing.h"
#include "plan/layers.h"

namespace jitquant {

class Flow {
 public:
  Flow(const std::unordered_map<Node*, Layer*>& layers, StaticValues& statics, const Aliasing& aliasing)
      : layers_(layers), statics_(statics), aliasing_(aliasing) {}

  // Whether an op can run on a quantized tensor and lose next to nothing by it.
  bool passesInt8(Node* node);

  // Whether a static layer reads the value, directly or through ops that pass int8 on.
  bool isWanted(Value* value);

  bool isStaticLayer(Node* node) const;

 private:
  bool isWantedBy(const Use& use);

  const std::unordered_map<Node*, Layer*>& layers_;
  StaticValues& statics_;
  const Aliasing& aliasing_;
  std::unordered_map<size_t, bool> wanted_;
};

// The output of the layer, or of the activation that its kernel takes in.
Value* fusedOutput(Node* node, StaticValues& statics);

}  // namespace jitquant
