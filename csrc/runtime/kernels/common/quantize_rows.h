// Normalizes one row of floats, and quantizes it with given qparams or with its own (per-token).
#pragma once

#include "runtime/kernels/common/schedule.h"

namespace jitquant::runtime {
namespace {

struct RowQParams {
  float scale, zeroPoint;
};

// Calls `body(start, count, chain)` on the vectors of a row. Each chain has an accumulator of its own, which
// hides the latency of an addition.
constexpr int kChains = 4;

template <typename Body>
inline void forChains(int64_t width, Body body) {
  int64_t start = 0;
  for (; start + kChains * kLanes <= width; start += kChains * kLanes) {
    JITQUANT_UNROLL
    for (int chain = 0; chain < kChains; ++chain) body(start + chain * kLanes, kLanes, chain);
  }
  for (; start < width; start += kLanes) body(start, min(kLanes, width - start), 0);
}

// The sum of `term(vector, count)` over a row.
template <typename Term>
inline float sumOver(const float* row, int64_t width, Term term) {
  Floats sums[kChains] = {};
  forChains(width, [&](int64_t start, int64_t count, int chain) {
    sums[chain] += term(load(row + start, count), count);
  });
  return sumOf(sums[0] + sums[1] + (sums[2] + sums[3]));
}

inline Floats onlyFirst(int64_t count, Floats x) {
  return count == kLanes ? x : laneNumbers() < static_cast<float>(count) ? x : Floats{};
}

// Calls `take(start, count, chain, normalized vector)`.
template <typename Take>
inline void normalize(const float* row, int64_t width, const Normalization norm, Take take) {
  const float size = static_cast<float>(width);
  float mean = 0, factor = 1;
  if (norm.kind == Norm::Layer) mean = sumOver(row, width, [](Floats x, int64_t) { return x; }) / size;
  if (norm.kind != Norm::None) {
    const float energy = sumOver(
        row, width, [=](Floats x, int64_t count) { return onlyFirst(count, (x - mean) * (x - mean)); });
    factor = 1 / __builtin_sqrtf(energy / size + norm.epsilon);
  }
  const auto each = [&](auto standardize) {
    forChains(width, [=](int64_t start, int64_t count, int chain) {
      const Floats x = standardize(load(row + start, count));
      take(start, count, chain,
           norm.gains ? fma(x, load(norm.gains + start, count), load(norm.offsets + start, count))
                      : onlyFirst(count, x));
    });
  };
  norm.kind == Norm::None ? each([](Floats x) { return x; })
                          : each([=](Floats x) { return (x - mean) * factor; });
}

[[gnu::flatten]] inline void normalizeRow(const float* row, float* result, int64_t width,
                                          const Normalization& norm) {
  normalize(row, width, norm,
            [=](int64_t start, int64_t count, int, Floats x) { store(result + start, x, count); });
}

class RangeFinder {
 public:
  void see(int chain, Floats x) {
    low_[chain] = min(x, low_[chain]), high_[chain] = max(x, high_[chain]);
    nanIfNotFinite_[chain] = fma(x, Floats{}, nanIfNotFinite_[chain]);
  }

  // The scale is NaN if a value was not finite, which makes the whole row of the result NaN.
  RowQParams qparams() const {
    const Floats nanIfNotFinite =
        nanIfNotFinite_[0] + nanIfNotFinite_[1] + (nanIfNotFinite_[2] + nanIfNotFinite_[3]);
    const Floats high = max(max(high_[0], high_[1]), max(high_[2], high_[3]));
    const float below = largestOf(-min(min(low_[0], low_[1]), min(low_[2], low_[3])));
    const float scale = below * (1.F / 255) + largestOf(high) * (1.F / 255) + __FLT_MIN__;
    return {scale + sumOf(nanIfNotFinite), toFloats(toQuantized(splat(below / scale)))[0]};
  }

 private:
  Floats low_[kChains] = {}, high_[kChains] = {}, nanIfNotFinite_[kChains] = {};
};

// These write whole vectors, so up to kLanes - 1 values past the row's end.

// Normalizes the row, and quantizes it to its own range. Meanwhile it prefetches the row that comes `next`.
[[gnu::flatten]] inline RowQParams quantizePerRow(const float* row, const float* next, float* scratch,
                                                  uint8_t* quantized, int64_t width,
                                                  const Normalization& norm) {
  RangeFinder finder;
  const bool isCopied = norm.kind != Norm::None || norm.gains;
  normalize(row, width, norm, [=, &finder](int64_t start, int64_t count, int chain, Floats x) {
    if (isCopied) store(scratch + start, x, count);
    finder.see(chain, x);
  });
  const RowQParams qparams = finder.qparams();
  const Floats inverseScales = splat(1 / qparams.scale), zeroPoint = splat(qparams.zeroPoint);
  forChains(width, [=, values = isCopied ? scratch : row](int64_t start, int64_t count, int) {
    __builtin_prefetch(next + start);
    store(quantized + start, toQuantized(fma(load(values + start, count), inverseScales, zeroPoint)));
  });
  return qparams;
}

inline void quantizeRow(const float* row, uint8_t* quantized, int64_t width, const float* inverseScales,
                        const float* zeroPoints) {
  forVectors(width, [=](int64_t start, int64_t count) {
    store(quantized + start, toQuantized(fma(load(row + start, count), load(inverseScales + start, count),
                                             load(zeroPoints + start, count))));
  });
}

}  // namespace
}  // namespace jitquant::runtime
