// Streaming statistics of one activation, in a fixed amount of memory.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>

#include "layers/formats.h"

namespace jitquant {

// The bins cover [-reach, reach), where reach is a power of two. Bins of two histograms therefore
// nest, and merging loses nothing. All zero bytes are the empty histogram.
struct Histogram {
  static constexpr int kBins = 2048;

  // `values` is float32 and finite, and `low` and `high` are its extremes. A large tensor is sampled.
  static Histogram of(const at::Tensor& values, double low, double high);
  void merge(Histogram other);

  // The qparams with the least squared error, from rounding and clipping together.
  UInt8QParams bestQParams() const;

  // The share of the values other than zero that this scale rounds to zero.
  double shareLost(double scale) const;

  double low, high;  // widened to hold zero
  double reach;
  std::array<double, kBins> counts;  // of values other than zero, which is exact with any qparams

 private:
  void widen(double newReach);
  double error(double from, double to) const;
};

}  // namespace jitquant
