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

// The sums of `term(vector, count)` over a row, lane by lane.
template <typename Term>
inline Floats sumsOver(const float* row, int64_t width, Term term) {
  Floats sums[kChains] = {};
  forChains(width, [&](int64_t start, int64_t count, int chain) {
    sums[chain] += term(load(row + start, count), count);
  });
  return sums[0] + sums[1] + (sums[2] + sums[3]);
}

template <typename Term>
inline float sumOver(const float* row, int64_t width, Term term) {
  return sumOf(sumsOver(row, width, term));
}

inline Floats onlyFirst(int64_t count, Floats x) {
  return count == kLanes ? x : laneNumbers() < static_cast<float>(count) ? x : Floats{};
}

// Takes a row to (x - mean) * factor.
struct RowMoments {
  float mean = 0, factor = 1;
};

inline Floats partialSums(const float* row, int64_t width) {
  return sumsOver(row, width, [](Floats x, int64_t) { return x; });
}

inline Floats partialEnergies(const float* row, int64_t width, float mean) {
  return sumsOver(row, width,
                  [=](Floats x, int64_t count) { return onlyFirst(count, (x - mean) * (x - mean)); });
}

inline RowMoments momentsOf(const float* row, int64_t width, const Normalization& norm) {
  if (norm.kind == Norm::None) return {};
  const float size = static_cast<float>(width),
              mean = norm.kind == Norm::Layer ? sumOf(partialSums(row, width)) / size : 0;
  return {mean, 1 / __builtin_sqrtf(sumOf(partialEnergies(row, width, mean)) / size + norm.epsilon)};
}

// Calls `take(start, count, chain, normalized vector)`.
template <typename Take>
inline void normalize(const float* row, int64_t width, const Normalization norm, RowMoments moments,
                      Take take) {
  const auto each = [&](auto standardize) {
    forChains(width, [=](int64_t start, int64_t count, int chain) {
      const Floats x = standardize(load(row + start, count));
      take(start, count, chain,
           norm.gains ? fma(x, load(norm.gains + start, count), load(norm.offsets + start, count))
                      : onlyFirst(count, x));
    });
  };
  norm.kind == Norm::None ? each([](Floats x) { return x; })
                          : each([=](Floats x) { return (x - moments.mean) * moments.factor; });
}

[[gnu::flatten]] inline void normalizeRow(const float* row, float* result, int64_t width,
                                          const Normalization& norm) {
  normalize(row, width, norm, momentsOf(row, width, norm),
            [=](int64_t start, int64_t count, int, Floats x) { store(result + start, x, count); });
}

class RangeFinder {
 public:
  void see(int chain, Floats x) {
    low_[chain] = min(x, low_[chain]), high_[chain] = max(x, high_[chain]);
    nanIfNotFinite_[chain] = fma(x, Floats{}, nanIfNotFinite_[chain]);
  }

  // Lane by lane. `above` is NaN if a value was not finite.
  Floats below() const { return -min(min(low_[0], low_[1]), min(low_[2], low_[3])); }
  Floats above() const {
    return max(max(high_[0], high_[1]), max(high_[2], high_[3])) +
           (nanIfNotFinite_[0] + nanIfNotFinite_[1] + (nanIfNotFinite_[2] + nanIfNotFinite_[3]));
  }

 private:
  Floats low_[kChains] = {}, high_[kChains] = {}, nanIfNotFinite_[kChains] = {};
};

// Of values from 0 up. As ints, NaN is above all numbers.
inline Floats largerMagnitude(Floats a, Floats b) {
  return Floats(Ints(a) > Ints(b) ? Ints(a) : Ints(b));
}

// A scale of NaN makes the whole row of the result NaN.
struct LaneQParams {
  LaneQParams(Floats below, Floats above)
      : scales(below * (1.F / 255) + above * (1.F / 255) + __FLT_MIN__),
        zeroPoints(toFloats(toQuantized(below / scales))) {}

  Floats scales, zeroPoints;
};

// These write whole vectors, so up to kLanes - 1 values past the row's end.

// Meanwhile it prefetches the row that comes `next`.
inline void quantizeWith(const float* row, const float* next, uint8_t* quantized, int64_t width,
                         float inverseScale, float zeroPoint) {
  const auto scaled = [=](int64_t start, int64_t count) {
    __builtin_prefetch(next + start);
    return min(splat(255), fma(load(row + start, count), splat(inverseScale), splat(zeroPoint)));
  };
  int64_t start = 0;
  for (; start + 4 * kLanes <= width; start += 4 * kLanes) {
    storeInts(quantized + start,
              toBytes({scaled(start, kLanes), scaled(start + kLanes, kLanes),
                       scaled(start + 2 * kLanes, kLanes), scaled(start + 3 * kLanes, kLanes)}));
  }
  for (; start < width; start += kLanes)
    storeQuantized<1>(quantized + start, toBytes({scaled(start, width - start)}), kLanes);
}

// Normalizes the row, and quantizes it to its own range.
[[gnu::flatten]] inline RowQParams quantizePerRow(const float* row, const float* next, float* scratch,
                                                  uint8_t* quantized, int64_t width,
                                                  const Normalization& norm) {
  RangeFinder finder;
  const bool isCopied = norm.kind != Norm::None || norm.gains;
  normalize(row, width, norm, momentsOf(row, width, norm),
            [=, &finder](int64_t start, int64_t count, int chain, Floats x) {
              if (isCopied) store(scratch + start, x, count);
              finder.see(chain, x);
            });
  const LaneQParams found(splat(reduce(abs(finder.below()), largerMagnitude)),
                          splat(reduce(abs(finder.above()), largerMagnitude)));
  quantizeWith(isCopied ? scratch : row, next, quantized, width, 1 / found.scales[0], found.zeroPoints[0]);
  return {found.scales[0], found.zeroPoints[0]};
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
