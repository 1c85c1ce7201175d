// Work on one row of floats: normalizing it, and rounding it to levels.
#pragma once

#include "runtime/kernels/tasks.h"

namespace jitquant::runtime {
namespace {

struct RowRange {
  float scale, zeroPoint;
};

// The sum of `term(vector, count)` over a row, in two chains so that neither waits for the other.
template <typename Term>
inline float sumOver(const float* row, int64_t width, Term term) {
  Floats sums{}, others{};
  forVectors(width, [&](int64_t start, int64_t count) {
    const Floats next = others;
    others = sums + term(load(row + start, count), count);
    sums = next;
  });
  return sumOf(sums + others);
}

inline void normalizeRow(const float* row, float* result, int64_t width, const Normalization norm) {
  const float size = static_cast<float>(width);
  float mean = 0, factor = 1;
  if (norm.kind == Norm::Layer) mean = sumOver(row, width, [](Floats x, int64_t) { return x; }) / size;
  if (norm.kind != Norm::None) {
    const float energy = sumOver(row, width, [=](Floats x, int64_t count) {
      const Floats square = (x - mean) * (x - mean);
      return count == kLanes ? square : laneNumbers() < static_cast<float>(count) ? square : Floats{};
    });
    factor = 1 / __builtin_sqrtf(energy / size + norm.epsilon);
  }
  forVectors(width, [=](int64_t start, int64_t count) {
    const Floats x = (load(row + start, count) - mean) * factor;
    store(result + start,
          norm.gains ? fma(x, load(norm.gains + start, count), load(norm.offsets + start, count)) : x, count);
  });
}

// NaN if the row has a value that is not finite, and so is every result that is scaled by it.
inline RowRange rangeOf(const float* row, int64_t width) {
  Floats low{}, high{}, poison{}, otherLow{}, otherHigh{}, otherPoison{};
  forVectors(width, [&](int64_t start, int64_t count) {
    const Floats x = load(row + start, count);
    const Floats nextLow = min(x, low), nextHigh = max(x, high), nextPoison = fma(x, Floats{}, poison);
    low = otherLow, high = otherHigh, poison = otherPoison;
    otherLow = nextLow, otherHigh = nextHigh, otherPoison = nextPoison;
  });
  poison += otherPoison;
  const float below = largestOf(-min(low, otherLow)), above = largestOf(max(high, otherHigh));
  const float scale = below * (1.F / 255) + above * (1.F / 255) + __FLT_MIN__;
  return {scale + sumOf(poison), toFloats(toLevels(splat(below / scale)))[0]};
}

// These write whole vectors, so up to kLanes - 1 levels past the row's end.

inline RowRange roundRow(const float* row, uint8_t* levels, int64_t width) {
  const RowRange range = rangeOf(row, width);
  const Floats steps = splat(1 / range.scale), zeroPoint = splat(range.zeroPoint);
  forVectors(width, [=](int64_t start, int64_t count) {
    store(levels + start, toLevels(fma(load(row + start, count), steps, zeroPoint)));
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
