// Rotary position embeddings (RoPE).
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
    for (int64_t task = tasks.begin; task < tasks.end; ++task)
      params_.isInterleaved ? rotateNeighbours(params_.rows[task]) : rotateHalves(params_.rows[task]);
  }

 private:
  void rotateHalves(const RopeRow row) const {
    const int64_t half = params_.width / 2, factorHalf = params_.hasFactorPerPair ? 0 : half;
    forVectors(half, [=](int64_t first, int64_t lanes) {
      const int64_t second = first + factorHalf;
      const Floats x = load(row.input + first, lanes), y = load(row.input + first + half, lanes);
      store(row.output + first, x * load(row.cosines + first, lanes) - y * load(row.sines + first, lanes),
            lanes);
      store(row.output + first + half,
            y * load(row.cosines + second, lanes) + x * load(row.sines + second, lanes), lanes);
    });
  }

  void rotateNeighbours(const RopeRow row) const {
    using Pairs = uint64_t __attribute__((vector_size(sizeof(Floats))));
    forVectors(params_.width, [=, isPerPair = params_.hasFactorPerPair](int64_t start, int64_t lanes) {
      const auto factors = [=](const float* all) {
        const Floats own = isPerPair ? load(all + start / 2, lanes / 2) : load(all + start, lanes);
        return isPerPair ? zipLow(own, own) : own;
      };
      const Floats x = load(row.input + start, lanes),
                   turned = Floats((Pairs(x) << 32 | Pairs(x) >> 32) ^ 0x80000000U);  // (a, b) to (-b, a)
      store(row.output + start, x * factors(row.cosines) + turned * factors(row.sines), lanes);
    });
  }

  const RopeParams& params_;
};

}  // namespace
}  // namespace jitquant::runtime
