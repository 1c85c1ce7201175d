// Pools and resizing, as the inputs that each output reads along one axis, and their weights.
#pragma once

#include "runtime/geometry.h"
#include "runtime/kernels.h"

namespace jitquant::runtime {

class AxisTaps {
 public:
  static AxisTaps pool(Resampling kind, int64_t inputs, const Window& window, bool roundsUp);
  // With a `factor`, positions are divided by that, and not by the ratio of the sizes.
  static AxisTaps resize(Resampling kind, int64_t inputs, int64_t outputs, double factor = 0);

  Taps taps() const {
    return {inputs_, std::ssize(starts_) - 1, starts_.data(), positions_.data(), weights_.data()};
  }

 private:
  explicit AxisTaps(int64_t inputs) : inputs_(inputs) {}
  void add(int64_t position, float weight);
  void addCubic(float position);
  void addAntialiased(bool isCubic, float centre, float ratio);
  void endOutput() { starts_.push_back(std::ssize(positions_)); }

  int64_t inputs_;
  std::vector<int64_t> starts_{0}, positions_;
  std::vector<float> weights_;
};

}  // namespace jitquant::runtime
