// Torch's prepare_jit puts no observer after some ops, and counts on quantization being carried through
// them. Its finalize then matches fixed patterns, so each use gets a dequantize of its own.
#pragma once

#include "quant/int8_paths.h"

namespace jitquant {

bool torchLeavesUnobserved(Node* node);

// The in-place ops whose result the code does not use. They must be noted before readers are pointed at it.
class BareStatements {
 public:
  void note(Graph& graph);
  bool contains(Node* node) const { return results_.contains(node->output()->unique()); }

 private:
  std::unordered_set<size_t> results_;
};

// Returns whether it went through a scalar add or mul.
bool propagateForFinalize(Graph& graph, const BareStatements& bare, at::QEngine engine, StaticValues& statics,
                          const Aliasing& aliasing);

}  // namespace jitquant
