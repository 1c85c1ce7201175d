// What a recurrent cell does after its two GEMMs.
#pragma once

#include "runtime/kernels/common/activations.h"
#include "runtime/kernels/common/schedule.h"

namespace jitquant::runtime {
namespace {

class GatesKernel {
 public:
  GatesKernel(const GatesParams& params, int64_t, Workspace&) : params_(params) {}

  int64_t tasks() const { return params_.rows; }
  int64_t work() const { return params_.rows * params_.width * gatesOf(params_.cell); }

  void run(Range rows) const {
    const auto [cell, unused, width, fromInput, fromHidden, hidden, memory] = params_;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t start = 0; start < width; start += kLanes) {
        const int64_t count = width - start, at = row * width + start,
                      first = row * width * gatesOf(cell) + start;
        const auto part = [&](const float* gates, int64_t gate) {
          return load(gates + first + gate * params_.width, count);
        };
        const auto gate = [&](int64_t which) {
          return part(params_.fromInput, which) + part(params_.fromHidden, which);
        };
        Floats next;
        if (cell == Cell::Lstm) {
          const Floats state =
              fma(sigmoid(gate(1)), load(memory + at, count), sigmoid(gate(0)) * tanh(gate(2)));
          store(memory + at, state, count);
          next = sigmoid(gate(3)) * tanh(state);
        } else if (cell == Cell::Gru) {
          const Floats candidate = tanh(fma(sigmoid(gate(0)), part(fromHidden, 2), part(fromInput, 2)));
          next = fma(sigmoid(gate(1)), load(hidden + at, count) - candidate, candidate);
        } else {
          next = cell == Cell::Tanh ? tanh(gate(0)) : max(Floats{}, gate(0));
        }
        store(hidden + at, next, count);
      }
    }
  }

 private:
  const GatesParams params_;
};

}  // namespace
}  // namespace jitquant::runtime
