// Normalizes and quantizes up to kLanes short rows at a time, with the bits that quantize_rows.h gives for
// each. For a short row, the sums across the lanes, the root and the divisions cost more than its elements.
// Here each row has one lane of those.
#pragma once

#include "runtime/kernels/common/quantize_rows.h"

namespace jitquant::runtime {
namespace {

class ShortRows {
 public:
  static constexpr int64_t kMaxElements = 4096;  // with their copy, they fill L1

  // How many rows to take at a time, or 0 if they are too few or too long to gain from it.
  static int64_t countFor(int64_t width, int64_t available) {
    const int64_t count = min(min(kLanes, available), kMaxElements / max(1, width));
    return count >= 4 ? count : 0;
  }

  ShortRows(const float* first, int64_t stride, int64_t count, int64_t width, const Normalization& norm)
      : first_(first), stride_(stride), count_(count), width_(width), norm_(norm) {
    if (norm.kind == Norm::None) return;
    const auto meansOf = [&](auto sumsOfRow) {
      Floats sums[kLanes];
      for (int64_t i = 0; i < kLanes; ++i) sums[i] = i < count ? sumsOfRow(i) : Floats{};
      return reduceEach(sums, [](Floats a, Floats b) { return a + b; }) / static_cast<float>(width);
    };
    if (norm.kind == Norm::Layer) means_ = meansOf([&](int64_t i) { return partialSums(row(i), width); });
    factors_ = 1 / sqrt(meansOf([&](int64_t i) { return partialEnergies(row(i), width, means_[i]); }) +
                        norm.epsilon);
  }

  void normalizeInto(float* results, int64_t stride) const {
    for (int64_t i = 0; i < count_; ++i, results += stride) {
      normalize(row(i), width_, norm_, {means_[i], factors_[i]},
                [=](int64_t start, int64_t count, int, Floats x) { store(results + start, x, count); });
    }
  }

  // `scratch` has room for all the rows.
  void quantizeInto(uint8_t* quantized, int64_t stride, RowQParams* qparams, float* scratch) const {
    const bool isCopied = norm_.kind != Norm::None || norm_.gains;
    Floats below[kLanes], above[kLanes];
    for (int64_t i = 0; i < kLanes; ++i) {
      RangeFinder finder;
      if (i < count_) {
        normalize(
            row(i), width_, norm_, {means_[i], factors_[i]},
            [=, &finder, own = scratch + i * width_](int64_t start, int64_t count, int chain, Floats x) {
              if (isCopied) store(own + start, x, count);
              finder.see(chain, x);
            });
      }
      below[i] = abs(finder.below()), above[i] = abs(finder.above());
    }
    const LaneQParams found(reduceEach(below, largerMagnitude), reduceEach(above, largerMagnitude));
    const Floats inverseScales = 1 / found.scales;
    for (int64_t i = 0; i < count_; ++i, quantized += stride) {
      quantizeWith(isCopied ? scratch + i * width_ : row(i), row(i + count_), quantized, width_,
                   inverseScales[i], found.zeroPoints[i]);
      qparams[i] = {found.scales[i], found.zeroPoints[i]};
    }
  }

 private:
  const float* row(int64_t i) const { return first_ + i * stride_; }

  const float* first_;
  const int64_t stride_, count_, width_;
  const Normalization norm_;
  Floats means_ = {}, factors_ = splat(1);
};

}  // namespace
}  // namespace jitquant::runtime
