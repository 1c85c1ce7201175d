// Where int8 tensors can flow in a graph, given the layers that are static.
#pragma once

#include "analysis/aliasing.h"
#include "backend/backend.h"

namespace jitquant {

class Flow {
 public:
  Flow(const std::unordered_map<Node*, Layer*>& layers, const Backend& backend, StaticValues& statics,
       const Aliasing& aliasing)
      : layers_(layers), backend_(backend), statics_(statics), aliasing_(aliasing) {}

  // Whether an op can run on a quantized tensor and lose next to nothing by it.
  bool passesInt8(Node* node);

  // Whether a static layer reads the value, directly or through ops that pass int8 on.
  bool isWanted(Value* value);

  bool isStaticLayer(Node* node) const;

 private:
  bool isWantedBy(const Use& use);

  const std::unordered_map<Node*, Layer*>& layers_;
  const Backend& backend_;
  StaticValues& statics_;
  const Aliasing& aliasing_;
  std::unordered_map<size_t, bool> wanted_;
};

// Why the op table or the backend keeps this op from running in this format.
Reason whyNot(Node* node, const Format& format, const Backend& backend, StaticValues& statics);

}  // namespace jitquant
