// One direction of one recurrent layer. The product with the input is done for all steps at once.
#pragma once

#include <span>

#include "runtime/jobs.h"

namespace jitquant::runtime {

constexpr int64_t gatesOf(Cell cell) {
  return cell == Cell::Lstm ? 4 : cell == Cell::Gru ? 3 : 1;
}

struct Recurrence {
  Cell cell;
  Weights fromInput, fromHidden;
  const float* input;                   // the rows of each step, one step after another
  std::span<const int64_t> batchSizes;  // of each step; they never grow
  bool reverses;
  float *hidden, *memory;  // the first state, and afterwards the last
  float* output;           // a row for each of the input's; may be null
  int64_t outputStride;
};

void recur(const Recurrence& recurrence, const Kernels& kernels, const Threads& threads);

}  // namespace jitquant::runtime
