// Lays matrices of any strides out as Float32 panels.
#pragma once

#include "runtime/kernels/common/strided.h"

namespace jitquant::runtime {
namespace {

class PackFloatsKernel {
 public:
  PackFloatsKernel(const PackFloatsParams& params, int64_t, Workspace&)
      : params_(params), panels_(ceilDiv(params.n, kPanelWidth)) {}

  int64_t tasks() const { return params_.matrices * panels_; }
  int64_t work() const { return tasks() * params_.k * 6 * kPanelWidth / kLanes; }

  void run(Range tasks) const {
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      const int64_t first = task % panels_ * kPanelWidth;
      loadElements(
          params_.input,
          {task / panels_ * params_.k, params_.k, first, min(kPanelWidth, params_.n - first),
           kPanelWidth / kLanes},
          reinterpret_cast<Floats*>(params_.packed + task * panelBytes(params_.k, WeightType::Float32)));
    }
  }

 private:
  const PackFloatsParams& params_;
  const int64_t panels_;
};

}  // namespace
}  // namespace jitquant::runtime
