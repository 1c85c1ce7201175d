// Pools and upsampling.
#pragma once

#include "runtime/kernels/epilogue.h"

namespace jitquant::runtime {
namespace {

constexpr int kResampledVectors = 4;

struct Pixel {
  int64_t image, z, y, x;
};

inline void advance(Pixel& at, const ResampleJob& job) {
  if (++at.x < job.axes[2].outputs) return;
  at.x = 0;
  if (++at.y < job.axes[1].outputs) return;
  at.y = 0;
  if (++at.z == job.axes[0].outputs) at = {at.image + 1, 0, 0, 0};
}

// The maximum of levels that keep their grid needs no floats.
inline bool onlyPicksLevels(const ResampleJob& job) {
  const Epilogue& epilogue = job.epilogue;
  return job.takesMaximum && job.input.grid.scales && epilogue.target.grid.scales &&
         epilogue.activation == Activation::None && epilogue.combine == Combine::None &&
         __builtin_memcmp(job.input.grid.scales, epilogue.target.grid.scales, job.channels * sizeof(float)) ==
             0 &&
         __builtin_memcmp(job.input.grid.zeroPoints, epilogue.target.grid.zeroPoints,
                          job.channels * sizeof(float)) == 0;
}

inline void pickLevels(const ResampleJob job, Pixel at, int64_t place, int64_t rows, int64_t channel,
                       int64_t width) {
  using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));
  const auto& [depth, height, across] = job.axes;
  const int64_t stride = job.input.stride;
  for (int64_t row = 0; row < rows; ++row, advance(at, job)) {
    Bytes largest{};
    for (int64_t i = depth.starts[at.z]; i < depth.starts[at.z + 1]; ++i) {
      for (int64_t j = height.starts[at.y]; j < height.starts[at.y + 1]; ++j) {
        const uint8_t* line =
            static_cast<const uint8_t*>(job.input.data) + channel +
            ((at.image * depth.inputs + depth.positions[i]) * height.inputs + height.positions[j]) *
                across.inputs * stride;
        for (int64_t k = across.starts[at.x], end = across.starts[at.x + 1]; k < end; ++k) {
          const uint8_t* pixel = line + across.positions[k] * stride;
          const auto levels = Bytes(width == kVectorBytes ? loadInts(pixel) : loadBytes(pixel, width));
          largest = levels > largest ? levels : largest;
        }
      }
    }
    uint8_t* to = static_cast<uint8_t*>(job.epilogue.target.data) +
                  (place + row) * job.epilogue.target.stride + channel;
    width == kVectorBytes ? storeInts(to, Ints(largest)) : storeBytes(to, Ints(largest), width);
  }
}

// Fills `rows` of each of `Vectors` columns, from `at` on. Only a single vector may be less than whole.
template <int Vectors, bool Maximum, typename Element>
void reduceWindows(const ResampleJob& job, Pixel at, int64_t rows, int64_t channel, int64_t width,
                   Floats* columns) {
  const auto& [depth, height, across] = job.axes;
  const int64_t stride = job.input.stride, lanes = Vectors == 1 ? width : kLanes;
  for (int64_t row = 0; row < rows; ++row, advance(at, job)) {
    Floats values[Vectors];
    for (Floats& value : values) value = splat(Maximum ? -kInfinity : 0);
    float total = 0;
    for (int64_t i = depth.starts[at.z]; i < depth.starts[at.z + 1]; ++i) {
      for (int64_t j = height.starts[at.y]; j < height.starts[at.y + 1]; ++j) {
        const Element* line =
            static_cast<const Element*>(job.input.data) + channel +
            ((at.image * depth.inputs + depth.positions[i]) * height.inputs + height.positions[j]) *
                across.inputs * stride;
        const float lineWeight = depth.weights[i] * height.weights[j];
        float lineTotal = 0;
        for (int64_t k = across.starts[at.x], end = across.starts[at.x + 1]; k < end; ++k) {
          const float weight = lineWeight * across.weights[k];
          lineTotal += weight;
          JITQUANT_UNROLL
          for (int v = 0; v < Vectors; ++v) {
            const Floats x = load(line + across.positions[k] * stride + v * kLanes, lanes);
            if constexpr (!Maximum) values[v] = fma(x, splat(weight), values[v]);
            if constexpr (Maximum)
              values[v] = sizeof(Element) == 1 ? max(x, values[v]) : x != x ? x : max(x, values[v]);
          }
        }
        total += lineTotal;
      }
    }
    JITQUANT_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      if constexpr (sizeof(Element) == 1) {
        const Floats zeroPoint = load(job.input.grid.zeroPoints + channel + v * kLanes, lanes);
        values[v] = (values[v] - zeroPoint * (Maximum ? 1 : total)) *
                    load(job.input.grid.scales + channel + v * kLanes, lanes);
      }
      columns[v * kColumnRows + row] = values[v];
    }
  }
}

template <int Vectors>
auto reducerFor(const ResampleJob& job) {
  if (job.input.grid.scales)
    return job.takesMaximum ? reduceWindows<Vectors, true, uint8_t> : reduceWindows<Vectors, false, uint8_t>;
  return job.takesMaximum ? reduceWindows<Vectors, true, float> : reduceWindows<Vectors, false, float>;
}

inline void resample(const ResampleJob& job, const Threads& threads) {
  constexpr int64_t kBand = kResampledVectors * kLanes;
  const int64_t planes = job.axes[0].outputs, height = job.axes[1].outputs, width = job.axes[2].outputs;
  const int64_t pixels = job.images * planes * height * width, bands = ceilDiv(job.channels, kBand);
  int64_t work = 3 * job.images * ceilDiv(job.channels, kLanes);
  for (const Taps& axis : job.axes) work *= axis.starts[axis.outputs];
  const bool picks = onlyPicksLevels(job);
  share(ceilDiv(pixels, kColumnRows) * bands, work, threads, [&](int64_t begin, int64_t end) {
    Finisher finisher(job.epilogue, Elements::Floats);
    Floats columns[kResampledVectors * kColumnRows];
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task / bands * kColumnRows, rows = least(kColumnRows, pixels - first),
                    line = first / width;
      const Pixel at{line / height / planes, line / height % planes, line % height, first % width};
      const int64_t last = least(job.channels, (task % bands + 1) * kBand);
      if (picks) pickLevels(job, at, first, rows, task % bands * kBand, last - task % bands * kBand);
      for (int64_t channel = task % bands * kBand, vectors; !picks && channel < last;
           channel += vectors * kLanes) {
        const int64_t lanes = least(kLanes, last - channel);
        vectors = last - channel == kBand ? kResampledVectors : last - channel >= 2 * kLanes ? 2 : 1;
        const auto reducer = vectors == 1   ? reducerFor<1>(job)
                             : vectors == 2 ? reducerFor<2>(job)
                                            : reducerFor<kResampledVectors>(job);
        reducer(job, at, rows, channel, lanes, columns);
        for (int64_t v = 0; v < vectors; ++v) {
          finisher.select(channel + v * kLanes, lanes, {});
          finisher.finish({columns + v * kColumnRows, rows, first});
        }
      }
    }
  });
}

}  // namespace
}  // namespace jitquant::runtime
