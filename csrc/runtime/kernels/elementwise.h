// The epilogue by itself, which also changes a tensor's layout and its grid.
#pragma once

#include "runtime/kernels/epilogue.h"

namespace jitquant::runtime {
namespace {

inline Elements elementsOf(const Source& source) {
  return source.grid.scales ? Elements::Levels : Elements::Floats;
}

inline Column columnOf(const Source& source, int64_t place, int64_t rows, int64_t channel) {
  const int64_t size = source.grid.scales ? 1 : sizeof(float);
  return {static_cast<const uint8_t*>(source.data) + (place * source.stride + channel) * size, rows, place,
          source.stride * size};
}

// Columns lie across the memory, so the CPU does not foresee them. Each fetches its share of the rows from
// `place` on.
inline void fetchShare(const Source& source, int64_t place, int64_t rows, int64_t channel) {
  const int64_t size = source.grid.scales ? 1 : sizeof(float);
  const auto* share =
      static_cast<const uint8_t*>(source.data) + (place * source.stride + channel * rows) * size;
  for (int64_t done = 0; done < rows * kLanes * size; done += kCacheLine)
    __builtin_prefetch(share + done, 0, 2);
}

inline Floats valuesAt(const Source& source, int64_t place, int64_t channel, int64_t width) {
  const void* data = columnOf(source, place, 1, channel).elements;
  if (!source.grid.scales) return load(static_cast<const float*>(data), width);
  const Affine affine = affineOf(source.grid, channel, width);
  return fma(load(static_cast<const uint8_t*>(data), width), affine.scale, affine.bias);
}

inline void loadPlanar(const float* first, int64_t plane, int64_t rows, int64_t width, Floats* values) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    Floats square[kLanes];
    for (int64_t lane = 0; lane < kLanes; ++lane)
      square[lane] = lane < width ? load(first + lane * plane + row, rows - row) : Floats{};
    transpose(square);
    for (int64_t i = 0; i < kLanes; ++i) values[row + i] = square[i];
  }
}

// An image has too few channels to fill a vector, so its planes are rounded as they lie, into a word a pixel.
inline void roundPlanes(const float* first, int64_t plane, int64_t channels, int64_t pixels,
                        const Target& target, int64_t place) {
  Words words[kColumnRows / kLanes] = {};
  for (int64_t channel = 0; channel < channels; ++channel) {
    const Floats steps = splat(1 / target.grid.scales[channel]),
                 zeroPoint = splat(target.grid.zeroPoints[channel]);
    forVectors(pixels, [&](int64_t start, int64_t count) {
      const Ints levels = toLevels(fma(load(first + channel * plane + start, count), steps, zeroPoint));
      words[start / kLanes] |= Words(levels) << static_cast<int>(8 * channel);
    });
  }
  uint8_t* to = static_cast<uint8_t*>(target.data) + place * channels;
  const auto* bytes = reinterpret_cast<const uint8_t*>(words);
  // A word overlaps the next pixels, so the last few are written exactly.
  const int64_t overlapping = most(0, pixels - 3);
#pragma GCC unroll 8
  for (int64_t i = 0; i < overlapping; ++i) __builtin_memcpy(to + i * channels, bytes + 4 * i, 4);
  for (int64_t i = overlapping; i < pixels; ++i) {
    for (int64_t channel = 0; channel < channels; ++channel)
      to[i * channels + channel] = bytes[4 * i + channel];
  }
}

inline void elementwise(const ElementwiseJob& job, const Threads& threads) {
  const int64_t chunks = ceilDiv(job.pixels, kColumnRows);
  const bool isLinear = job.epilogue.activation == Activation::None;
  const bool roundsPlanes = job.isPlanar && job.epilogue.target.grid.scales && isLinear &&
                            job.epilogue.combine == Combine::None && job.channels <= 4 &&
                            job.epilogue.target.stride == job.channels;
  const bool gateScales = job.otherIsGate && isLinear && job.epilogue.combine == Combine::Multiply;
  const Source& gates = job.epilogue.other;
  share(job.images * chunks, job.images * job.pixels * job.channels / kLanes * 12, threads,
        [&](int64_t begin, int64_t end) {
          Floats values[kColumnRows];
          Epilogue epilogue = job.epilogue;
          if (gateScales) epilogue.combine = Combine::None;
          Finisher finisher(epilogue, elementsOf(job.input));
          for (int64_t task = begin; task < end; ++task) {
            const int64_t image = task / chunks, pixel = task % chunks * kColumnRows;
            const int64_t rows = least(kColumnRows, job.pixels - pixel), place = image * job.pixels + pixel;
            if (job.otherIsGate) epilogue.other = {columnOf(gates, image, 1, 0).elements, 0, gates.grid};
            const auto planeOf = [&](int64_t channel) {
              return static_cast<const float*>(job.input.data) +
                     (image * job.channels + channel) * job.pixels + pixel;
            };
            if (roundsPlanes) {
              roundPlanes(planeOf(0), job.pixels, job.channels, rows, epilogue.target, place);
              continue;
            }
            for (int64_t channel = 0; channel < job.channels; channel += kLanes) {
              const int64_t width = least(kLanes, job.channels - channel);
              const Affine own = affineOf(job.input.grid, channel, width);
              const Floats gate = gateScales ? valuesAt(gates, image, channel, width) : splat(1);
              finisher.select(channel, width, {own.scale * gate, own.bias * gate});
              if (job.isPlanar) loadPlanar(planeOf(channel), job.pixels, rows, width, values);
              finisher.finish(job.isPlanar ? Column{values, rows, place}
                                           : columnOf(job.input, place, rows, channel));
            }
          }
        });
}

}  // namespace
}  // namespace jitquant::runtime
