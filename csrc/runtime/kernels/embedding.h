// Looks up rows of a table, and reduces them. With 4 bits, the low nibbles hold the first half of a row.
#pragma once

#include "runtime/kernels/common/schedule.h"

namespace jitquant::runtime {
namespace {

class EmbeddingKernel {
 public:
  EmbeddingKernel(const EmbeddingParams& params, int64_t, Workspace&) : params_(params) {}

  int64_t tasks() const { return params_.bags; }
  int64_t work() const { return startOf(params_.bags) * (params_.width / 2 + 50); }

  void run(Range tasks) const {
    constexpr int64_t kRowsAhead = 16;
    int64_t prefetched = startOf(tasks.begin);
    for (int64_t bag = tasks.begin; bag < tasks.end; ++bag) {
      float* result = params_.output + bag * params_.width;
      int64_t size = 0;
      for (int64_t i = startOf(bag); i < startOf(bag + 1); ++i) {
        for (; prefetched < min(i + kRowsAhead, startOf(tasks.end)); ++prefetched) {
          __builtin_prefetch(rowAt(prefetched));
          __builtin_prefetch(rowAt(prefetched) + params_.rowBytes - 1);
        }
        if (params_.indices[i] != params_.skippedIndex)
          addToBag(rowAt(i), params_.factors ? params_.factors[i] : 1, size++ == 0, result);
      }
      if (size > 0 && params_.mode != BagMode::Mean) continue;
      forVectors(params_.width, [=](int64_t start, int64_t count) {
        store(result + start, size ? load(result + start, count) / static_cast<float>(size) : Floats{},
              count);
      });
    }
  }

 private:
  int64_t startOf(int64_t bag) const { return params_.starts ? params_.starts[bag] : bag; }
  const uint8_t* rowAt(int64_t i) const { return params_.table + params_.indices[i] * params_.rowBytes; }

  void addToBag(const uint8_t* row, float factor, bool isFirst, float* bag) const {
    const int64_t bytes = params_.rowBytes - kRowTrailerBytes;
    const Floats scale = Floats(splatWord(row + bytes)) * factor,
                 offset = Floats(splatWord(row + bytes + 4)) * factor;
    const bool takesMaximum = params_.mode == BagMode::Max;
    const auto add = [=](float* to, int64_t width, auto unpack) {
      forVectors(width, [=](int64_t start, int64_t count) {
        Floats x = fma(unpack(load(row + start, count)), scale, offset);
        if (!isFirst) x = takesMaximum ? max(x, load(to + start, count)) : x + load(to + start, count);
        store(to + start, x, count);
      });
    };
    if (params_.type == WeightType::Int8)
      return add(bag, params_.width, [](Floats values) { return values; });
    add(bag, bytes, [](Floats both) { return toFloats(nearest(both) & 15); });
    add(bag + bytes, params_.width - bytes, [](Floats both) { return toFloats(nearest(both) >> 4); });
  }

  const EmbeddingParams params_;
};

}  // namespace
}  // namespace jitquant::runtime
