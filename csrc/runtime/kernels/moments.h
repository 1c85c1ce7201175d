// The statistics of a group or instance norm. The elementwise kernel then applies them.
#pragma once

#include "runtime/kernels/common/strided.h"

namespace jitquant::runtime {
namespace {

class MomentsKernel {
 public:
  MomentsKernel(const MomentsParams& params, int64_t, Workspace&)
      : params_(params), chunks_(ceilDiv(params.pixels, params.chunkPixels)) {}

  int64_t tasks() const { return params_.images * chunks_; }
  int64_t work() const { return params_.images * params_.pixels * ceilDiv(params_.channels, kLanes) * 6; }

  void run(Range tasks) const {
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      const int64_t pixel = task % chunks_ * params_.chunkPixels,
                    rows = min(params_.chunkPixels, params_.pixels - pixel);
      const uint8_t* first = addressOf(params_.input, task / chunks_ * params_.pixels + pixel);
      float* moments = params_.moments + 2 * task * params_.channels;
      for (int64_t channel = 0; channel < params_.channels;) {
        withConstant<kMaxVectors>(max(1, (params_.channels - channel) / kLanes), [&](auto vectors) {
          params_.input.qparams.scales
              ? accumulate<vectors.value>(first, rows, channel, moments)
              : accumulate<vectors.value>(reinterpret_cast<const float*>(first), rows, channel, moments);
          channel += vectors.value * kLanes;
        });
      }
    }
  }

 private:
  static constexpr int kMaxVectors = 4;

  // The sums are about the first pixel, so that a large mean does not swamp the spread.
  template <int Vectors, typename Element>
  void accumulate(const Element* first, int64_t rows, int64_t channel, float* moments) const {
    const int64_t stride = params_.input.stride, lanes = Vectors > 1 ? kLanes : params_.channels - channel;
    Floats origins[Vectors], sums[Vectors] = {}, squares[Vectors] = {};
    JITQUANT_UNROLL
    for (int v = 0; v < Vectors; ++v) origins[v] = load(first + channel + v * kLanes, lanes);
    for (int64_t row = 1; row < rows; ++row) {
      JITQUANT_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const Element* own = first + row * stride + channel + v * kLanes;
        if (v == 0 || sizeof(Element) > 1) __builtin_prefetch(own + rows * stride, 0, 2);
        const Floats x = load(own, lanes) - origins[v];
        sums[v] += x, squares[v] = fma(x, x, squares[v]);
      }
    }
    const auto count = static_cast<float>(rows);
    JITQUANT_UNROLL
    for (int v = 0; v < Vectors; ++v, channel += kLanes) {
      const Affine affine = dequantizationOf(params_.input.qparams, channel, lanes);
      store(moments + channel, fma(origins[v] + sums[v] / count, affine.scale, affine.bias), lanes);
      store(moments + params_.channels + channel,
            max(Floats{}, squares[v] - sums[v] * sums[v] / count) * affine.scale * affine.scale, lanes);
    }
  }

  const MomentsParams& params_;
  const int64_t chunks_;
};

}  // namespace
}  // namespace jitquant::runtime
