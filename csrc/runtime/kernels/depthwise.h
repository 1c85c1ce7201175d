// A depthwise convolution sums too few values for the dot product instructions. One vector of channels of a
// patch of the input is widened to floats once, and each of those then serves a whole window.
#pragma once

#include "runtime/kernels/conv.h"

namespace jitquant::runtime {
namespace {

struct WindowLines {
  const int64_t* offsets;  // into the patch
  int64_t count, stride;
  const Floats* weights;  // for each line, its taps
};

// `Outputs` neighbours, from lines of `Taps` adjoining taps. A `Stride` of 0 is that of `lines`, with one
// tap.
template <int Outputs, int Taps, int Stride>
[[gnu::noinline]] void slide(const WindowLines lines, const Floats* patch, Floats* results, int64_t count) {
  const int64_t stride = Stride ? Stride : lines.stride;
  for (int64_t x = 0; x < count; x += Outputs, patch += Outputs * stride) {
    Floats sums[Outputs] = {};
    for (int64_t line = 0; line < lines.count; ++line) {
      const Floats *inputs = patch + lines.offsets[line], *weights = lines.weights + line * Taps;
      JITQUANT_UNROLL
      for (int tap = 0; tap < Taps; ++tap) {
        JITQUANT_UNROLL
        for (int i = 0; i < Outputs; ++i) sums[i] = fma(inputs[i * stride + tap], weights[tap], sums[i]);
      }
    }
    JITQUANT_UNROLL
    for (int i = 0; i < Outputs; ++i) results[x + i] = sums[i];
  }
}

using Slide = void (*)(WindowLines, const Floats*, Floats*, int64_t);

template <int Outputs>
Slide slideFor(const Axis& axis) {
  if (axis.dilation != 1 || axis.stride > 2) return nullptr;
  if (axis.taps == 3) return axis.stride == 1 ? slide<Outputs, 3, 1> : slide<Outputs, 3, 2>;
  if (axis.taps == 5) return axis.stride == 1 ? slide<Outputs, 5, 1> : slide<Outputs, 5, 2>;
  return nullptr;
}

inline int64_t spanOf(const Axis& axis, int64_t outputs) {
  return (outputs - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1;
}

// How the output is cut into tiles, whose patches fit the first cache level if the window allows it.
struct DepthwiseTiling {
  explicit DepthwiseTiling(const ConvJob& job) {
    constexpr int64_t kPatchVectors = (20 << 10) / kVectorBytes;
    const auto& [depth, height, width] = job.axes;
    const int64_t run = roundUp(width.outputs, 7) < roundUp(width.outputs, 8) ? 7 : 8;
    const Slide unrolled = run == 7 ? slideFor<7>(width) : slideFor<8>(width);
    takesWholeLines = unrolled != nullptr;
    slider = unrolled ? unrolled : run == 7 ? slide<7, 1, 0> : slide<8, 1, 0>;
    const int64_t runs = height.outputs == 1 ? 32 : width.stride == 1 ? 4 : 2;
    columns = roundUp(least(width.outputs, most(runs * run, spanOf(width, 1) / width.stride)), run);
    patchWidth = spanOf(width, columns);
    const int64_t fitting =
        (kPatchVectors / (patchWidth * depth.taps) - spanOf(height, 1)) / height.stride + 1;
    rows = partsOf(height.outputs,
                   partsOf(height.outputs, most(fitting, most(1, spanOf(height, 1) / height.stride))));
    patchHeight = spanOf(height, rows);
  }

  Slide slider;
  bool takesWholeLines;
  int64_t rows, columns, patchHeight, patchWidth;
};

class DepthwiseTiles {
 public:
  DepthwiseTiles(const ConvJob& job, const DepthwiseTiling& tiling)
      : job_(job),
        tiling_(tiling),
        taps_(tapsOf(job.axes)),
        patch_(job.axes[0].taps * tiling.patchHeight * tiling.patchWidth),
        sums_(kColumnRows + 2 * tiling.columns),
        weights_(taps_),
        offsets_(taps_),
        finisher_(job.epilogue, Elements::Floats) {
    const auto& [depth, height, width] = job.axes;
    for (int64_t kz = 0; kz < depth.taps; ++kz) {
      for (int64_t ky = 0; ky < height.taps; ++ky) {
        for (int64_t kx = 0; kx < (tiling.takesWholeLines ? 1 : width.taps); ++kx)
          offsets_.get()[lines_++] =
              (kz * tiling.patchHeight + ky * height.dilation) * tiling.patchWidth + kx * width.dilation;
      }
    }
  }

  void run(int64_t image, int64_t z, int64_t y, int64_t x, int64_t channel) {
    const auto& [depth, height, width] = job_.axes;
    const int64_t lanes = least(kLanes, job_.groups - channel);
    const int64_t rows = least(tiling_.rows, height.outputs - y),
                  columns = least(tiling_.columns, width.outputs - x);
    for (int64_t tap = 0; tap < taps_; ++tap) {
      const Floats bytes = load(job_.weights.packed + tap * job_.groups + channel, lanes);
      weights_.get()[tap] = bytes > 127 ? bytes - 256 : bytes;
    }
    widenPatch(image, z, y, x, rows, channel, lanes);

    finisher_.select(channel, lanes, affineOf(job_.weights, channel, lanes, 0));
    const WindowLines lines{offsets_.get(), lines_, width.stride, weights_.get()};
    int64_t place = ((image * depth.outputs + z) * height.outputs + y) * width.outputs + x, pending = 0;
    for (int64_t i = 0; i < rows; ++i) {
      tiling_.slider(lines, patch_.get() + i * height.stride * tiling_.patchWidth, sums_.get() + pending,
                     columns);
      pending += columns;
      // Whole lines follow each other in the result, so they can be finished together.
      if (columns == width.outputs && i + 1 < rows && pending < kColumnRows) continue;
      finisher_.finish({sums_.get(), pending, place});
      place += most(pending, width.outputs);
      pending = 0;
    }
  }

 private:
  static void widenLine(const uint8_t* levels, int64_t stride, int64_t count, int64_t lanes, Floats* line) {
    if (lanes < kLanes) {
      for (int64_t i = 0; i < count; ++i) line[i] = load(levels + i * stride, lanes);
      return;
    }
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) line[i] = load(levels + i * stride);
  }

  [[gnu::noinline]] void widenPatch(int64_t image, int64_t z, int64_t y, int64_t x, int64_t rows,
                                    int64_t channel, int64_t lanes) {
    const auto& [depth, height, width] = job_.axes;
    const Floats padding = load(job_.padding + channel, lanes);
    const int64_t stride = job_.input.stride, span = tiling_.patchWidth,
                  left = width.origin + x * width.stride;
    const int64_t begin = least(span, most(0, -left)), end = most(begin, least(span, width.inputs - left));
    for (int64_t kz = 0; kz < depth.taps; ++kz) {
      const int64_t inputZ = depth.origin + z * depth.stride + kz * depth.dilation;
      for (int64_t i = 0; i < spanOf(height, rows); ++i) {
        const int64_t inputY = height.origin + y * height.stride + i;
        Floats* line = patch_.get() + (kz * tiling_.patchHeight + i) * span;
        int64_t done = 0;
        if (isInside(depth, inputZ) && isInside(height, inputY) && begin < end) {
          for (; done < begin; ++done) line[done] = padding;
          const uint8_t* levels =
              static_cast<const uint8_t*>(job_.input.data) + channel +
              (((image * depth.inputs + inputZ) * height.inputs + inputY) * width.inputs + left + begin) *
                  stride;
          widenLine(levels, stride, end - begin, lanes, line + begin);
          done = end;
        }
        for (; done < span; ++done) line[done] = padding;
      }
    }
  }

  const ConvJob& job_;
  const DepthwiseTiling& tiling_;
  const int64_t taps_;
  int64_t lines_ = 0;
  Scratch<Floats> patch_, sums_, weights_;
  Scratch<int64_t> offsets_;
  Finisher finisher_;
};

inline void depthwise(const ConvJob& job, const Threads& threads) {
  const DepthwiseTiling tiling(job);
  const int64_t planes = job.axes[0].outputs, height = job.axes[1].outputs, width = job.axes[2].outputs;
  const int64_t down = partsOf(height, tiling.rows), across = partsOf(width, tiling.columns),
                vectors = partsOf(job.groups, kLanes);
  const int64_t work = job.images * planes * height * width * vectors * (tapsOf(job.axes) + 12);
  share(job.images * planes * down * across * vectors, work, threads, [&](int64_t begin, int64_t end) {
    DepthwiseTiles tiles(job, tiling);
    for (int64_t task = begin; task < end;) {
      const int64_t tile = task / vectors, plane = tile / across / down;
      const int64_t image = plane / planes, z = plane % planes, y = tile / across % down * tiling.rows,
                    x = tile % across * tiling.columns;
      for (int64_t v = task % vectors; v < vectors && task < end; ++v, ++task)
        tiles.run(image, z, y, x, v * kLanes);
    }
  });
}

}  // namespace
}  // namespace jitquant::runtime
