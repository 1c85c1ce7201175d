// For operators that only move data, and so need no kernel for each ISA.
#pragma once

#include <algorithm>

#include "runtime/operators/launch.h"

namespace jitquant::runtime {

// Calls `body(row)` for each row, on as many threads as are worth waking for that many elements.
template <typename Body>
void forEachRow(const ThreadPool& threads, int64_t rows, int64_t width, const Body& body) {
  constexpr int64_t kMinElementsPerThread = 1 << 15;  // torch's own grain for such loops
  const int64_t shares = std::clamp<int64_t>(rows * width / kMinElementsPerThread, 1, threads.count);
  auto runShares = [&](int64_t begin, int64_t end) {
    for (int64_t row = rows * begin / shares; row < rows * end / shares; ++row) body(row);
  };
  if (shares == 1) return runShares(0, 1);
  threads.run(
      shares,
      [](int64_t begin, int64_t end, void* run) { (*static_cast<decltype(runShares)*>(run))(begin, end); },
      &runShares);
}

}  // namespace jitquant::runtime
