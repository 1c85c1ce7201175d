// Finds the activation that alone reads a value, however the model spells it.
#pragma once

#include "backend/native/native_graph.h"

namespace jitquant {

struct FoundActivation {
  runtime::Activation kind;
  double alpha = 0, beta = 0;
  std::vector<Node*> nodes = {};  // in program order; only the last one's result is read elsewhere
};

// Readers of only the value's shape do not count.
std::optional<FoundActivation> findActivation(Value* value, NativeGraph& native);

}  // namespace jitquant
