// A module in which each quantized layer has a switch between its precisions, so that the accuracy search
// can try plans without converting again. It runs only in this process.
//
//   y = layer(x)      becomes      y = static(x) if on(0) else per_row(x) if on(1) else float(x)
#pragma once

#include "quant/links.h"

namespace jitquant {

class Trial {
 public:
  explicit Trial(std::vector<Ladder> ladders);

  // Adds a layer for each rung between the planned one and float.
  void insertSwitches(Layers& layers, StaticValues& statics) const;

  // Takes the index of a rung for each ladder, and forgets the errors so far. To record errors, each layer
  // also runs in float.
  void select(const std::vector<size_t>& rungs, bool recordsErrors);

  // For each ladder, the energy of its layer's float output and that of its error.
  std::vector<std::pair<double, double>> energies() const;

  Module module;
  std::vector<Ladder> ladders;
  std::vector<Link> links;

 private:
  int64_t rowOfRecording() const { return firstRows_.back(); }

  // A row for each rung but float, and one whose switch turns recording on; see kTrialColumns.
  at::Tensor table_;
  std::vector<int64_t> firstRows_;  // of each ladder, and past the last
};

}  // namespace jitquant
