// LayerNorm and RMSNorm over the channels of each row.
#pragma once

#include "runtime/kernels/common/epilogue.h"
#include "runtime/kernels/common/short_rows.h"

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
        chunkRows_(max(4, min(32, 256 / max(1, vectors_)))),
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
      for (int64_t done = 0; done < count;) {
        auto* own = reinterpret_cast<float*>(rows_ + done * vectors_);
        const EvenRows even = isQuantized ? EvenRows{0, vectors_ * kLanes, count - done}
                                          : evenRowsAt(params_.input, first + done, count - done);
        done += normalizeSome(
            isQuantized ? own : static_cast<const float*>(params_.input.data) + even.offset, even,
            storesDirectly_ ? static_cast<float*>(output.data) + (first + done) * output.stride : own,
            storesDirectly_ ? output.stride : vectors_ * kLanes);
      }
      for (int64_t channel = 0; !storesDirectly_ && channel < width; channel += kEpilogueWidth) {
        epilogue_.select(channel, min(kEpilogueWidth, width - channel),
                         [](int64_t, int64_t) { return Scaling(); });
        epilogue_.run({rows_ + channel / kLanes, vectors_ * kVectorBytes, count, first});
      }
    }
  }

 private:
  // Returns how many of the rows it took.
  [[gnu::noinline, gnu::flatten]] int64_t normalizeSome(const float* rows, const EvenRows& even,
                                                        float* results, int64_t stride) const {
    const int64_t count = ShortRows::countFor(params_.width, even.count);
    if (count == 0) return normalizeRow(rows, results, params_.width, params_.norm), 1;
    ShortRows(rows, even.stride, count, params_.width, params_.norm).normalizeInto(results, stride);
    return count;
  }

  const NormParams& params_;
  const bool storesDirectly_;
  const int64_t vectors_, chunkRows_;
  Floats* rows_;
  EpilogueKernel epilogue_;
};

}  // namespace
}  // namespace jitquant::runtime
