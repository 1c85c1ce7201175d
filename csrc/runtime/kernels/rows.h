// Work on one row of floats: normalizing it, and rounding it to levels.
#pragma once

#include "runtime/kernels/tasks.h"

namespace jitquant::runtime {
namespace {

struct RowRange {
  float scale, zeroPoint;
};

// Calls `body(start, count, chain)` on the vectors of a row. Sums of different chains do not wait for each
// other.
constexpr int kChains = 4;

template <typename Body>
inline void forChains(int64_t width, Body body) {
  int64_t start = 0;
  for (; start + kChains * kLanes <= width; start += kChains * kLanes) {
    JITQUANT_UNROLL
    for (int chain = 0; chain < kChains; ++chain) body(start + chain * kLanes, kLanes, chain);
  }
  for (; start < width; start += kLanes) body(start, least(kLanes, width - start), 0);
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
    poison_[chain] = fma(x, Floats{}, poison_[chain]);
  }

  // NaN if a value was not finite, and so is every result that is scaled by it.
  RowRange range() const {
    const Floats poison = poison_[0] + poison_[1] + (poison_[2] + poison_[3]);
    const Floats high = max(max(high_[0], high_[1]), max(high_[2], high_[3]));
    const float below = largestOf(-min(min(low_[0], low_[1]), min(low_[2], low_[3])));
    const float scale = below * (1.F / 255) + largestOf(high) * (1.F / 255) + __FLT_MIN__;
    return {scale + sumOf(poison), toFloats(toLevels(splat(below / scale)))[0]};
  }

 private:
  Floats low_[kChains] = {}, high_[kChains] = {}, poison_[kChains] = {};
};

// These write whole vectors, so up to kLanes - 1 levels past the row's end.

// The row that comes `next` is fetched meanwhile.
[[gnu::flatten]] inline RowRange normalizeAndRound(const float* row, const float* next, float* scratch,
                                                   uint8_t* levels, int64_t width,
                                                   const Normalization& norm) {
  RangeFinder finder;
  const bool isCopied = norm.kind != Norm::None || norm.gains;
  normalize(row, width, norm, [=, &finder](int64_t start, int64_t count, int chain, Floats x) {
    if (isCopied) store(scratch + start, x, count);
    finder.see(chain, x);
  });
  const RowRange range = finder.range();
  const Floats steps = splat(1 / range.scale), zeroPoint = splat(range.zeroPoint);
  forChains(width, [=, values = isCopied ? scratch : row](int64_t start, int64_t count, int) {
    __builtin_prefetch(next + start);
    store(levels + start, toLevels(fma(load(values + start, count), steps, zeroPoint)));
  });
  return range;
}

inline void roundRow(const float* row, uint8_t* levels, int64_t width, const float* steps,
                     const float* zeroPoints) {
  forVectors(width, [=](int64_t start, int64_t count) {
    store(levels + start, toLevels(fma(load(row + start, count), load(steps + start, count),
                                       load(zeroPoints + start, count))));
  });
}

inline void norm(const NormJob& job, const Threads& threads) {
  share(job.rows, job.rows * job.width / 2, threads, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row)
      normalizeRow(job.input + row * job.width, job.output + row * job.width, job.width, job.norm);
  });
}

inline void rotate(const RotationRow* rows, int64_t count, int64_t width) {
  const int64_t half = width / 2;
  for (const RotationRow* row = rows; row != rows + count; ++row) {
    forVectors(half, [half, row = *row](int64_t first, int64_t lanes) {
      const int64_t second = first + half;
      const Floats x = load(row.input + first, lanes), y = load(row.input + second, lanes);
      store(row.output + first, x * load(row.cosines + first, lanes) - y * load(row.sines + first, lanes),
            lanes);
      store(row.output + second, y * load(row.cosines + second, lanes) + x * load(row.sines + second, lanes),
            lanes);
    });
  }
}

}  // namespace
}  // namespace jitquant::runtime
