// Looks up rows of a table, and reduces them. With 4 bits, the low nibbles hold the first half of a row.
#pragma once

#include "runtime/kernels/tasks.h"

namespace jitquant::runtime {
namespace {

inline void addToBag(const BagJob& job, const uint8_t* row, float factor, bool isFirst, float* bag) {
  const int64_t bytes = job.rowBytes - kRowTrailerBytes;
  const Floats scale = Floats(splatWord(row + bytes)) * factor,
               offset = Floats(splatWord(row + bytes + 4)) * factor;
  const bool takesMaximum = job.mode == BagMode::Max;
  const auto add = [=](float* to, int64_t width, auto levelsOf) {
    forVectors(width, [=](int64_t start, int64_t count) {
      Floats x = fma(levelsOf(load(row + start, count)), scale, offset);
      if (!isFirst) x = takesMaximum ? max(x, load(to + start, count)) : x + load(to + start, count);
      store(to + start, x, count);
    });
  };
  if (job.bits == 8) return add(bag, job.width, [](Floats levels) { return levels; });
  add(bag, bytes, [](Floats both) { return toFloats(nearest(both) & 15); });
  add(bag + bytes, job.width - bytes, [](Floats both) { return toFloats(nearest(both) >> 4); });
}

inline void bags(const BagJob& job, const Threads& threads) {
  constexpr int64_t kRowsAhead = 16;
  const auto startOf = [&](int64_t bag) { return job.starts ? job.starts[bag] : bag; };
  share(job.bags, startOf(job.bags) * (job.width / 2 + 50), threads, [&](int64_t begin, int64_t end) {
    int64_t fetched = startOf(begin);
    for (int64_t bag = begin; bag < end; ++bag) {
      float* result = job.output + bag * job.width;
      int64_t size = 0;
      for (int64_t i = startOf(bag); i < startOf(bag + 1); ++i) {
        for (; fetched < least(i + kRowsAhead, startOf(end)); ++fetched) {
          const uint8_t* row = job.table + job.indices[fetched] * job.rowBytes;
          __builtin_prefetch(row);
          __builtin_prefetch(row + job.rowBytes - 1);
        }
        if (job.indices[i] != job.skippedIndex)
          addToBag(job, job.table + job.indices[i] * job.rowBytes, job.factors ? job.factors[i] : 1,
                   size++ == 0, result);
      }
      if (size > 0 && job.mode != BagMode::Mean) continue;
      forVectors(job.width, [=](int64_t start, int64_t count) {
        store(result + start, size ? load(result + start, count) / static_cast<float>(size) : Floats{},
              count);
      });
    }
  });
}

}  // namespace
}  // namespace jitquant::runtime
