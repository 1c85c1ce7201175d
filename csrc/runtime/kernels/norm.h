// LayerNorm and RMSNorm over the channels of each row.
#pragma once

#include "runtime/kernels/common/epilogue.h"

namespace jitquant::runtime {
namespace {

class NormKernel {
 public:
  NormKernel(const NormParams& params, int64_t, Workspace& workspace)
      : params_(params),
        storesDirectly_(params.epilogue.activation == Activation::None &&
                        params.epilogue.combine == Combine::None && !params.epilogue.program &&
                        !params.epilogue.output.qparams.scales && params.epilogue.output.plane <= 1),
        vectors_(ceilDiv(params.width, kLanes)),
        chunkRows_(storesDirectly_ ? 1 : max(4, min(32, 256 / max(1, vectors_)))),
        rows_(workspace.take<Floats>(chunkRows_ * vectors_)),
        epilogue_(params.epilogue, TileType::Float, workspace) {}

  int64_t tasks() const { return ceilDiv(params_.rows, chunkRows_); }
  int64_t work() const { return params_.rows * params_.width / 2; }

  void run(Range tasks) {
    const int64_t width = params_.width;
    const OutputRows& output = params_.epilogue.output;
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      const int64_t first = task * chunkRows_, count = min(chunkRows_, params_.rows - first);
      const bool isQuantized = params_.input.qparams.scales;
      if (isQuantized) loadValues(params_.input, {first, count, 0, width, vectors_}, rows_);
      for (int64_t i = 0; i < count; ++i) {
        auto* own = reinterpret_cast<float*>(rows_ + i * vectors_);
        normalizeRow(isQuantized ? own : reinterpret_cast<const float*>(addressOf(params_.input, first + i)),
                     storesDirectly_ ? static_cast<float*>(output.data) + (first + i) * output.stride : own,
                     width, params_.norm);
      }
      for (int64_t channel = 0; !storesDirectly_ && channel < width; channel += kEpilogueWidth) {
        epilogue_.select(channel, min(kEpilogueWidth, width - channel),
                         [](int64_t, int64_t) { return Scaling(); });
        epilogue_.run({rows_ + channel / kLanes, vectors_ * kVectorBytes, count, first});
      }
    }
  }

 private:
  const NormParams& params_;
  const bool storesDirectly_;
  const int64_t vectors_, chunkRows_;
  Floats* rows_;
  EpilogueKernel epilogue_;
};

}  // namespace
}  // namespace jitquant::runtime
