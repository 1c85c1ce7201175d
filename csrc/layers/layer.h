// A layer is one op that can be quantized by itself. The plan is the list of layers, each with its precision.
#pragma once

#include "analysis/static_values.h"
#include "layers/formats.h"

namespace jitquant {

constexpr int64_t kNoScheme = -1;

struct Layer {
  Node* node = nullptr;  // null once it is lowered, or another layer does its work
  LayerReport report;
  int64_t scheme = kNoScheme;
  std::vector<int64_t> probes = {};  // of each activation that it reads, then of its output
  bool readsInt8 = false;            // an earlier kernel shows that its inputs are float32

  // Of a convolution that can run as an im2col GEMM: its mean number of windows in calibration.
  std::optional<int64_t> outputLength = {};
  bool mayBeQuantized = false;        // neither a qconfig nor a choice keeps it in float
  bool hasLearnedQParams = false;     // from quantization-aware training
  const Layer* mergedInto = nullptr;  // the layer whose kernel call does its work too

  // What the backend recognised at or after this layer but left alone, and why. Notes are joined by "; ".
  std::string notFused = {};

  Format format() const { return formatOf(report.precision); }
  bool has(Precision precision) const { return report.precision == precision; }
  bool choosesRanges() const { return format().activations >= ActivationMode::Dynamic; }  // at each call
  void decline(std::string reason);
};

using Layers = std::vector<Layer>;

// In program order, forward's first, all in float.
Layers findLayers(Program& program, StaticValues& statics);

// Adds `#2`, `#3` and so on to names that repeat. Older generations are counted first, so that a new kind of
// layer never takes a name that a recipe has for another. There is one generation for each layer.
void numberRepeats(Layers& layers, const std::vector<int>& generations);

bool isAnyQuantized(const Layers& layers);

std::unordered_map<Node*, Layer*> layersByNode(Layers& layers);

}  // namespace jitquant
