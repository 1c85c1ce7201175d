// A layer is one op that has an int8 kernel. The plan is the list of layers, each with its precision.
#pragma once

#include "ir/static_values.h"

namespace jitquant {

constexpr int64_t kNoScheme = -1;

struct Layer {
  Node* node = nullptr;  // null once it is lowered, or another layer does its work
  LayerReport report;
  int64_t scheme = kNoScheme;
  std::vector<int64_t> probes = {};  // of each activation that it reads, then of its output
  bool readsInt8 = false;            // an earlier kernel shows that its inputs are float32

  bool has(Precision precision) const { return report.precision == precision; }
  void decline(std::string reason);
};

using Layers = std::vector<Layer>;

// In program order, forward's first, all in float.
Layers findLayers(Program& program, StaticValues& statics);

bool isAnyQuantized(const Layers& layers);

std::unordered_map<Node*, Layer*> layersByNode(Layers& layers);

}  // namespace jitquant
