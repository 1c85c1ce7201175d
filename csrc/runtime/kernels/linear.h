#pragma once

#include "runtime/kernels/product.h"

namespace jitquant::runtime {
namespace {

class LinearRows {
 public:
  LinearRows(const LinearJob& job, int64_t rows)
      : job_(job),
        width_(job.weights.depth),
        stride_(rowStrideOf(job.weights)),
        groups_(job.weights.bits == 4 ? stepsOf(job.weights) : 0),
        levels_(rows * stride_),
        starts_(rows),
        ranges_(rows),
        floats_(2 * width_ + rows * groups_) {
    if (!job.grid.scales) return;
    forVectors(width_, [&](int64_t start, int64_t count) {
      store(steps() + start, 1 / load(job.grid.scales + start, count), count);
    });
  }

  RowBlock make(int64_t, int64_t first, int64_t count) {
    const Source& input = job_.input;
    for (int64_t i = 0; i < count; ++i) {
      uint8_t* own = levels_.get() + i * stride_;
      starts_.get()[i] = own;
      if (!input.grid.scales) {
        const float* row = static_cast<const float*>(input.data) + (first + i) * input.stride;
        round(row, i + 1 < count ? row + input.stride : row, i);
        continue;
      }
      const uint8_t* given = static_cast<const uint8_t*>(input.data) + (first + i) * input.stride;
      if (width_ % kKAlignment == 0) {
        starts_.get()[i] = given;
      } else {
        __builtin_memcpy(own, given, width_);
      }
    }
    const bool hasRanges = !input.grid.scales && !job_.grid.scales;
    return {starts_.get(), 1, hasRanges ? ranges_.get() : nullptr, groupSums(), nullptr, first, count};
  }

 private:
  float* steps() const { return floats_.get() + width_; }
  float* groupSums() const { return floats_.get() + 2 * width_; }

  void round(const float* row, const float* next, int64_t index) {
    uint8_t* levels = levels_.get() + index * stride_;
    if (job_.grid.scales) {
      normalizeRow(row, floats_.get(), width_, job_.norm);
      return roundRow(floats_.get(), levels, width_, steps(), job_.grid.zeroPoints);
    }
    ranges_.get()[index] = normalizeAndRound(row, next, floats_.get(), levels, width_, job_.norm);
    for (int64_t group = 0; group < groups_; ++group) {
      const int64_t size = least(kInt4GroupSize, width_ - group * kInt4GroupSize);
      Floats sums{};
      forVectors(size, [&](int64_t start, int64_t count) {
        sums += load(levels + group * kInt4GroupSize + start, count);
      });
      groupSums()[index * groups_ + group] = sumOf(sums) - static_cast<float>(kLevelOffset * size);
    }
  }

  const LinearJob& job_;
  const int64_t width_, stride_, groups_;
  Scratch<uint8_t> levels_;
  Scratch<const uint8_t*> starts_;
  Scratch<RowRange> ranges_;
  Scratch<float> floats_;  // a normalized row, the grid's steps in a unit, and the sums of the groups
};

inline void linear(const LinearJob& job, const Threads& threads) {
  multiply<LinearRows>(job, job.rows, 1, job.backwards, threads);
}

}  // namespace
}  // namespace jitquant::runtime
