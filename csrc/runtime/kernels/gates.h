// What a recurrent cell does after its two products.
#pragma once

#include "runtime/kernels/activations.h"
#include "runtime/kernels/tasks.h"

namespace jitquant::runtime {
namespace {

inline void gates(const GatesJob& job) {
  const int64_t width = job.width, stride = width * (job.cell == Cell::Lstm  ? 4
                                                     : job.cell == Cell::Gru ? 3
                                                                             : 1);
  for (int64_t row = 0; row < job.rows; ++row) {
    for (int64_t start = 0; start < width; start += kLanes) {
      const int64_t count = width - start, at = row * width + start;
      const auto part = [&](const float* sums, int64_t gate) {
        return load(sums + row * stride + gate * width + start, count);
      };
      const auto gate = [&](int64_t which) {
        return part(job.fromInput, which) + part(job.fromHidden, which);
      };
      Floats hidden;
      if (job.cell == Cell::Lstm) {
        const Floats memory =
            fma(sigmoid(gate(1)), load(job.memory + at, count), sigmoid(gate(0)) * tanh(gate(2)));
        store(job.memory + at, memory, count);
        hidden = sigmoid(gate(3)) * tanh(memory);
      } else if (job.cell == Cell::Gru) {
        const Floats candidate = tanh(fma(sigmoid(gate(0)), part(job.fromHidden, 2), part(job.fromInput, 2)));
        hidden = fma(sigmoid(gate(1)), load(job.hidden + at, count) - candidate, candidate);
      } else {
        hidden = job.cell == Cell::Tanh ? tanh(gate(0)) : max(Floats{}, gate(0));
      }
      store(job.hidden + at, hidden, count);
    }
  }
}

}  // namespace
}  // namespace jitquant::runtime
