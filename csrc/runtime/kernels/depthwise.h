// A depthwise convolution has no channels to sum over. One vector of channels of a patch of the input is
// widened once, and each of its cells then serves a whole window. A cell is a float, or where one instruction
// takes the dot product of any four bytes, a word with the levels of four lines.
#pragma once

#include "runtime/kernels/conv.h"

namespace jitquant::runtime {
namespace {

template <bool AreWords>
struct CellsOf {
  using Vector = Floats;
  static constexpr int kLines = 1;
  static constexpr Elements kSums = Elements::Floats;

  static Vector ofLevels(Ints levels, Vector) { return toFloats(levels); }
  static Vector ofWeights(Ints bytes, Vector) { return toFloats((bytes ^ 128) - 128); }
  static Vector add(Vector sums, Vector levels, Vector weights) { return fma(levels, weights, sums); }
};

template <bool AreWords>
  requires AreWords
struct CellsOf<AreWords> {
  using Vector = Ints;
  static constexpr int kLines = 4;
  static constexpr Elements kSums = Elements::Ints;

  static Vector ofLevels(Ints levels, Vector above) { return ofWeights(levels ^ kLevelOffset, above); }
  static Vector ofWeights(Ints bytes, Vector above) { return Ints(Words(above) << 8) | bytes; }
  static Vector add(auto sums, Vector levels, Vector weights) { return dot(sums, levels, weights); }
};

using Cells = CellsOf<kDotsOnce>;
using CellVector = Cells::Vector;

struct WindowLines {
  const int64_t* offsets;  // into the patch
  int64_t count, stride;
  const CellVector* weights;  // for each line, its taps
};

// `Outputs` neighbours, from lines of `Taps` adjoining taps. A `Stride` of 0 is that of `lines`, with one
// tap.
template <int Outputs, int Taps, int Stride>
[[gnu::noinline]] void slide(const WindowLines& given, const CellVector* patch, CellVector* results,
                             int64_t count) {
  const WindowLines lines = given;
  const int64_t stride = Stride ? Stride : lines.stride;
  for (int64_t x = 0; x < count; x += Outputs, patch += Outputs * stride) {
    CellVector sums[Outputs] = {};
    for (int64_t line = 0; line < lines.count; ++line) {
      const CellVector *inputs = patch + lines.offsets[line], *weights = lines.weights + line * Taps;
      JITQUANT_UNROLL
      for (int tap = 0; tap < Taps; ++tap) {
        JITQUANT_UNROLL
        for (int i = 0; i < Outputs; ++i)
          sums[i] = Cells::add(sums[i], inputs[i * stride + tap], weights[tap]);
      }
    }
    JITQUANT_UNROLL
    for (int i = 0; i < Outputs; ++i) results[x + i] = sums[i];
  }
}

using Slide = void (*)(const WindowLines&, const CellVector*, CellVector*, int64_t);

template <int Outputs>
Slide slideFor(const Axis& axis) {
  if (axis.dilation != 1 || axis.stride > 2) return nullptr;
  if (axis.taps == 3) return axis.stride == 1 ? slide<Outputs, 3, 1> : slide<Outputs, 3, 2>;
  if (axis.taps == 5) return axis.stride == 1 ? slide<Outputs, 5, 1> : slide<Outputs, 5, 2>;
  return axis.taps == 7 && axis.stride == 1 ? slide<Outputs, 7, 1> : nullptr;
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
    rows = ceilDiv(height.outputs,
                   ceilDiv(height.outputs, most(fitting, most(1, spanOf(height, 1) / height.stride))));
    patchHeight = spanOf(height, rows);
  }

  Slide slider;
  bool takesWholeLines;
  int64_t rows, columns, patchHeight, patchWidth;
};

struct DepthwiseTile {
  int64_t image, z, y, x;
};

class DepthwiseTiles {
 public:
  DepthwiseTiles(const ConvJob& job, const DepthwiseTiling& tiling)
      : job_(job),
        tiling_(tiling),
        linesOfCell_(job.axes[1].dilation == 1 ? Cells::kLines : 1),
        patch_((job.axes[0].taps * tiling.patchHeight + 1) * tiling.patchWidth),
        sums_(kColumnRows + 2 * tiling.columns),
        weights_(tapsOf(job.axes)),
        offsets_(tapsOf(job.axes)),
        finisher_(job.epilogue, Cells::kSums) {
    const auto& [depth, height, width] = job.axes;
    forCellLines([&](int64_t kz, int64_t, int64_t last) {
      for (int64_t kx = 0; kx < (tiling.takesWholeLines ? 1 : width.taps); ++kx)
        offsets_.get()[lines_++] =
            (kz * tiling.patchHeight + last * height.dilation + 1) * tiling.patchWidth + kx * width.dilation;
    });
    __builtin_memset(patch_.get(), 0, tiling.patchWidth * kVectorBytes);  // the line above the first
  }

  void run(const DepthwiseTile& tile, int64_t channel) {
    const auto& [depth, height, width] = job_.axes;
    const int64_t lanes = least(kLanes, job_.groups - channel);
    const int64_t rows = least(tiling_.rows, height.outputs - tile.y),
                  columns = least(tiling_.columns, width.outputs - tile.x);
    lanes == kLanes ? widen<true>(tile, rows, channel) : widen<false>(tile, rows, channel);

    finisher_.select(channel, lanes, affineOf(job_.weights, channel, lanes, kLevelOffset));
    const WindowLines lines{offsets_.get(), lines_, width.stride, weights_.get()};
    const CellVector* patch = patch_.get();
    CellVector* sums = sums_.get();
    int64_t place =
                ((tile.image * depth.outputs + tile.z) * height.outputs + tile.y) * width.outputs + tile.x,
            pending = 0;
    for (int64_t i = 0; i < rows; ++i, patch += height.stride * tiling_.patchWidth) {
      tiling_.slider(lines, patch, sums + pending, columns);
      pending += columns;
      // Whole lines follow each other in the result, so they can be finished together.
      if (columns == width.outputs && i + 1 < rows && pending < kColumnRows) continue;
      finisher_.finish({sums, pending, place});
      place += most(pending, width.outputs);
      pending = 0;
    }
  }

 private:
  // Calls `body(kz, first, last)` on the lines of the window that share a cell.
  template <typename Body>
  void forCellLines(Body body) const {
    const int64_t planes = job_.axes[0].taps, lines = job_.axes[1].taps, step = linesOfCell_;
    for (int64_t kz = 0; kz < planes; ++kz) {
      for (int64_t first = 0; first < lines; first += step) body(kz, first, least(first + step, lines) - 1);
    }
  }

  // Fills the weights and the patch.
  template <bool IsWhole>
  [[gnu::noinline]] void widen(const DepthwiseTile tile, int64_t rows, int64_t channel) {
    const auto [depth, height, width] = job_.axes;
    const int64_t stride = job_.groups, span = tiling_.patchWidth,
                  left = width.origin + tile.x * width.stride;
    const auto bytesAt = [lanes = stride - channel](const uint8_t* from) {
      return IsWhole ? ::widen(from) : ::widen(from, lanes);
    };
    CellVector* weight = weights_.get();
    forCellLines([&, packed = job_.weights.packed + channel](int64_t kz, int64_t first, int64_t last) {
      for (int64_t kx = 0; kx < width.taps; ++kx) {
        CellVector cell{};
        for (int64_t ky = first; ky <= last; ++ky)
          cell =
              Cells::ofWeights(bytesAt(packed + ((kz * height.taps + ky) * width.taps + kx) * stride), cell);
        *weight++ = cell;
      }
    });

    const Ints padding = bytesAt(job_.padding + channel);
    const int64_t begin = least(span, most(0, -left)), end = most(begin, least(span, width.inputs - left)),
                  lines = spanOf(height, rows);
    const auto* input = static_cast<const uint8_t*>(job_.input.data) + channel;
    for (int64_t kz = 0; kz < depth.taps; ++kz) {
      const int64_t z = depth.origin + tile.z * depth.stride + kz * depth.dilation;
      CellVector* line = patch_.get() + (kz * tiling_.patchHeight + 1) * span;
      const CellVector* above = patch_.get();
      for (int64_t y = height.origin + tile.y * height.stride, last = y + lines; y < last;
           ++y, above = line, line += span) {
        int64_t x = 0;
        if (isInside(depth, z) && isInside(height, y) && begin < end) {
          for (; x < begin; ++x) line[x] = Cells::ofLevels(padding, above[x]);
          const uint8_t* levels =
              input +
              (((tile.image * depth.inputs + z) * height.inputs + y) * width.inputs + left + begin) * stride;
#pragma GCC unroll 2
          for (; x < end; ++x, levels += stride) line[x] = Cells::ofLevels(bytesAt(levels), above[x]);
        }
        for (; x < span; ++x) line[x] = Cells::ofLevels(padding, above[x]);
      }
    }
  }

  const ConvJob& job_;
  const DepthwiseTiling& tiling_;
  const int64_t linesOfCell_;
  int64_t lines_ = 0;
  Scratch<CellVector> patch_, sums_, weights_;
  Scratch<int64_t> offsets_;
  Finisher finisher_;
};

inline void depthwise(const ConvJob& job, const Threads& threads) {
  const DepthwiseTiling tiling(job);
  const int64_t planes = job.axes[0].outputs, height = job.axes[1].outputs, width = job.axes[2].outputs;
  const int64_t down = ceilDiv(height, tiling.rows), across = ceilDiv(width, tiling.columns),
                vectors = ceilDiv(job.groups, kLanes);
  const int64_t work = job.images * planes * height * width * vectors * (tapsOf(job.axes) + 12);
  share(job.images * planes * down * across * vectors, work, threads, [&](int64_t begin, int64_t end) {
    DepthwiseTiles tiles(job, tiling);
    for (int64_t task = begin; task < end;) {
      const int64_t index = task / vectors, plane = index / across / down;
      const DepthwiseTile tile{plane / planes, plane % planes, index / across % down * tiling.rows,
                               index % across * tiling.columns};
      for (int64_t v = task % vectors; v < vectors && task < end; ++v, ++task) tiles.run(tile, v * kLanes);
    }
  });
}

}  // namespace
}  // namespace jitquant::runtime
