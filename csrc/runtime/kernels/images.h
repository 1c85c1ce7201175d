// The kernels without weights: pools and upsampling, and the epilogue by itself.
#pragma once

#include "runtime/kernels/epilogue.h"

namespace jitquant::runtime {
namespace {

constexpr int kResampledVectors = 4;

struct Pixel {
  int64_t image, z, y, x;
};

// Fills `rows` of each of `Vectors` columns, from `at` on. Only a single vector may be less than whole.
template <int Vectors, bool Maximum, typename Element>
void reduceWindows(const ResampleJob& job, Pixel at, int64_t rows, int64_t channel, int64_t width,
                   Floats* columns) {
  const auto& [depth, height, across] = job.axes;
  const int64_t stride = job.input.stride, lanes = Vectors == 1 ? width : kLanes;
  for (int64_t row = 0; row < rows; ++row) {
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
    if (++at.x < across.outputs) continue;
    at.x = 0;
    if (++at.y < height.outputs) continue;
    at.y = 0;
    if (++at.z == depth.outputs) at = {at.image + 1, 0, 0, 0};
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
  const int64_t pixels = job.images * planes * height * width, bands = partsOf(job.channels, kBand);
  int64_t work = 3 * job.images * partsOf(job.channels, kLanes);
  for (const Taps& axis : job.axes) work *= axis.starts[axis.outputs];
  share(partsOf(pixels, kColumnRows) * bands, work, threads, [&](int64_t begin, int64_t end) {
    Floats columns[kResampledVectors * kColumnRows];
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task / bands * kColumnRows, rows = least(kColumnRows, pixels - first),
                    line = first / width;
      const Pixel at{line / height / planes, line / height % planes, line % height, first % width};
      const int64_t last = least(job.channels, (task % bands + 1) * kBand);
      for (int64_t channel = task % bands * kBand, vectors; channel < last; channel += vectors * kLanes) {
        const int64_t lanes = least(kLanes, last - channel);
        vectors = last - channel == kBand ? kResampledVectors : last - channel >= 2 * kLanes ? 2 : 1;
        const auto reducer = vectors == 1   ? reducerFor<1>(job)
                             : vectors == 2 ? reducerFor<2>(job)
                                            : reducerFor<kResampledVectors>(job);
        reducer(job, at, rows, channel, lanes, columns);
        for (int64_t v = 0; v < vectors; ++v)
          finish(job.epilogue, {columns + v * kColumnRows, rows, channel + v * kLanes, lanes, first});
      }
    }
  });
}

inline void loadPlanar(const float* first, int64_t plane, const Column& column) {
  for (int64_t row = 0; row < column.rows; row += kLanes) {
    Floats square[kLanes];
    for (int64_t lane = 0; lane < kLanes; ++lane)
      square[lane] = lane < column.width ? load(first + lane * plane + row, column.rows - row) : Floats{};
    transpose(square);
    for (int64_t i = 0; i < kLanes; ++i) column.values[row + i] = square[i];
  }
}

// An image has too few channels to fill a vector, so its planes are rounded as they lie.
inline void roundPlanes(const float* first, int64_t plane, int64_t channels, int64_t pixels,
                        const Target& target, int64_t place) {
  uint8_t levels[kColumnRows];
  const int64_t stride = target.stride;
  for (int64_t channel = 0; channel < channels; ++channel) {
    const Floats steps = splat(1 / target.grid.scales[channel]),
                 zeroPoint = splat(target.grid.zeroPoints[channel]);
    forVectors(pixels, [&](int64_t start, int64_t count) {
      store(levels + start, toLevels(fma(load(first + channel * plane + start, count), steps, zeroPoint)));
    });
    uint8_t* to = static_cast<uint8_t*>(target.data) + place * stride + channel;
#pragma GCC unroll 8
    for (int64_t i = 0; i < pixels; ++i) to[i * stride] = levels[i];
  }
}

inline void elementwise(const ElementwiseJob& job, const Threads& threads) {
  const int64_t chunks = partsOf(job.pixels, kColumnRows);
  const bool onlyRounds = job.epilogue.target.grid.scales && job.epilogue.activation == Activation::None &&
                          job.epilogue.combine == Combine::None;
  share(job.images * chunks, job.images * job.pixels * job.channels / kLanes * 12, threads,
        [&](int64_t begin, int64_t end) {
          Floats values[kColumnRows];
          Epilogue epilogue = job.epilogue;
          for (int64_t task = begin; task < end; ++task) {
            const int64_t image = task / chunks, pixel = task % chunks * kColumnRows;
            const int64_t rows = least(kColumnRows, job.pixels - pixel), place = image * job.pixels + pixel;
            if (job.otherIsGate) {
              const Source& gates = job.epilogue.other;
              epilogue.other = {static_cast<const uint8_t*>(gates.data) +
                                    image * gates.stride * (gates.grid.scales ? 1 : 4),
                                0, gates.grid};
            }
            const auto planeOf = [&](int64_t channel) {
              return static_cast<const float*>(job.input.data) +
                     (image * job.channels + channel) * job.pixels + pixel;
            };
            if (job.isPlanar && onlyRounds && job.channels <= kLanes / 2) {
              roundPlanes(planeOf(0), job.pixels, job.channels, rows, epilogue.target, place);
              continue;
            }
            for (int64_t channel = 0; channel < job.channels; channel += kLanes) {
              const Column column{values, rows, channel, least(kLanes, job.channels - channel), place};
              job.isPlanar ? loadPlanar(planeOf(channel), job.pixels, column)
                           : mergeFrom(job.input, column, [](const Floats*, Floats x) { return x; });
              finish(epilogue, column);
            }
          }
        });
}

}  // namespace
}  // namespace jitquant::runtime
