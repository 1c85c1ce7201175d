// Beside convert itself, two ways to ask what it would give.
#pragma once

#include <jitquant/jitquant.h>

namespace jitquant {

// The plan for a prepared module, as if calibration had reached every layer.
std::vector<LayerReport> preview(const torch::jit::Module& prepared);

// A module in which each quantized layer has a switch between float and int8, and measures its own error.
// It runs only in this process.
struct Trial {
  // Runs only these layers in int8 from now on, and forgets the errors so far.
  void select(const std::vector<int64_t>& rows);
  // For each layer, the energy of its float output and that of its error.
  std::vector<std::pair<double, double>> energies() const;

  torch::jit::Module module;
  std::vector<std::string> layers;
  at::Tensor table;  // a row for each layer; see kTrialColumns
};

Trial makeTrial(const torch::jit::Module& prepared, const Choices& choices);

}  // namespace jitquant
