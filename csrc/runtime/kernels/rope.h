// Rotary position embeddings (RoPE), in the form that pairs the two halves of a row.
#pragma once

#include "runtime/kernels/common/schedule.h"

namespace jitquant::runtime {
namespace {

class RopeKernel {
 public:
  RopeKernel(const RopeParams& params, int64_t, Workspace&) : params_(params) {}

  int64_t tasks() const { return params_.count; }
  int64_t work() const { return params_.count * params_.width / 4; }

  void run(Range tasks) const {
    const int64_t half = params_.width / 2;
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      forVectors(half, [half, row = params_.rows[task]](int64_t first, int64_t lanes) {
        const int64_t second = first + half;
        const Floats x = load(row.input + first, lanes), y = load(row.input + second, lanes);
        store(row.output + first, x * load(row.cosines + first, lanes) - y * load(row.sines + first, lanes),
              lanes);
        store(row.output + second,
              y * load(row.cosines + second, lanes) + x * load(row.sines + second, lanes), lanes);
      });
    }
  }

 private:
  const RopeParams& params_;
};

}  // namespace
}  // namespace jitquant::runtime
