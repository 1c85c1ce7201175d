#pragma once

#include "runtime/kernels/product.h"

namespace jitquant::runtime {
namespace {

class LinearRows {
 public:
  LinearRows(const LinearJob& job, int64_t rows)
      : job_(job),
        width_(job.weights.depth),
        stride_(levelStrideOf(job.weights)),
        groups_(job.weights.bits == 4 ? stepsOf(job.weights) : 0),
        levels_(rows * stride_),
        ranges_(rows),
        floats_(2 * width_ + rows * groups_) {
    if (!job.grid.scales) return;
    forVectors(width_, [&](int64_t start, int64_t count) {
      store(steps() + start, 1 / load(job.grid.scales + start, count), count);
    });
  }

  RowBlock make(int64_t, int64_t first, int64_t count) {
    RowBlock block{
        .levels = levels_.get(), .stride = stride_, .groupSums = groupSums(), .first = first, .count = count};
    const Source& input = job_.input;
    if (input.grid.scales) {
      const uint8_t* given = static_cast<const uint8_t*>(input.data) + first * input.stride;
      if (width_ % kDepthStep == 0)
        return {.levels = given, .stride = input.stride, .first = first, .count = count};
      for (int64_t i = 0; i < count; ++i)
        __builtin_memcpy(levels_.get() + i * stride_, given + i * input.stride, width_);
      return block;
    }
    for (int64_t i = 0; i < count; ++i)
      round(static_cast<const float*>(input.data) + (first + i) * input.stride, i);
    if (!job_.grid.scales) block.ranges = ranges_.get();
    return block;
  }

 private:
  float* steps() const { return floats_.get() + width_; }
  float* groupSums() const { return floats_.get() + 2 * width_; }

  void round(const float* row, int64_t index) {
    if (job_.norm.kind != Norm::None || job_.norm.gains) {
      normalizeRow(row, floats_.get(), width_, job_.norm);
      row = floats_.get();
    }
    uint8_t* levels = levels_.get() + index * stride_;
    if (job_.grid.scales) return roundRow(row, levels, width_, steps(), job_.grid.zeroPoints);
    ranges_.get()[index] = roundRow(row, levels, width_);
    for (int64_t group = 0; group < groups_; ++group) {
      const int64_t size = least(kGroup, width_ - group * kGroup);
      Floats sums{};
      forVectors(size,
                 [&](int64_t start, int64_t count) { sums += load(levels + group * kGroup + start, count); });
      groupSums()[index * groups_ + group] = sumOf(sums) - static_cast<float>(kLevelOffset * size);
    }
  }

  const LinearJob& job_;
  const int64_t width_, stride_, groups_;
  Scratch<uint8_t> levels_;
  Scratch<RowRange> ranges_;
  Scratch<float> floats_;  // a normalized row, the grid's steps in a unit, and the sums of the groups
};

inline void linear(const LinearJob& job, const Threads& threads) {
  multiply<LinearRows>(job, job.rows, 1, job.backwards, threads);
}

}  // namespace
}  // namespace jitquant::runtime
