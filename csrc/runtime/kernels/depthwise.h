// A depthwise convolution has no channels to sum over, so it is no GEMM. For one vector of channels, it
// widens a patch of the input to 32 bits once, and then slides the window over that. Where one instruction
// takes the dot product of any four bytes, each 32-bit cell holds the values of four lines. Else it holds one
// float.
#pragma once

#include "runtime/kernels/common/epilogue.h"
#include "runtime/kernels/windows.h"

#ifdef JITQUANT_HAS_DOT4
#include "runtime/kernels/depthwise_square.h"
#endif

namespace jitquant::runtime {
namespace {

template <typename InputElement, typename WeightElement>
struct FloatCells {
  using Vector = Floats;
  using Input = InputElement;
  using Weight = WeightElement;
  static constexpr int kLines = 1;
  static constexpr TileType kAccumulators = TileType::Float;

  static Vector ofInput(const Input* pixel, int64_t lanes, Vector) { return load(pixel, lanes); }
  static Vector ofWeight(const float* tap, int64_t lanes, Vector) { return load(tap, lanes); }
  static Vector ofWeight(const uint8_t* tap, int64_t lanes, Vector) {
    return toFloats((loadWidened(tap, lanes) ^ 128) - 128);
  }
  static Vector add(Vector accumulators, Vector inputs, Vector weights) {
    return fma(inputs, weights, accumulators);
  }
};

// `above` is the cell of the line before, whose oldest byte is dropped.
struct WordCells {
  using Vector = Ints;
  using Input = uint8_t;
  using Weight = uint8_t;
  static constexpr int kLines = 4;
  static constexpr TileType kAccumulators = TileType::Int32;

  static Vector ofInput(const Input* pixel, int64_t lanes, Vector above) {
    return Ints(Words(above) << 8) | (loadWidened(pixel, lanes) ^ kActivationOffset);
  }
  static Vector ofWeight(const Weight* tap, int64_t lanes, Vector above) {
    return Ints(Words(above) << 8) | loadWidened(tap, lanes);
  }
  static Vector add(auto accumulators, Vector inputs, Vector weights) {
    return dot(accumulators, inputs, weights);
  }
};

template <typename Cells>
class DepthwiseKernel {
 public:
  DepthwiseKernel(const ConvParams& params, int64_t, Workspace& workspace)
      : params_(params),
        tiling_(params),
        down_(ceilDiv(params.axes[1].outputs, tiling_.rows)),
        across_(ceilDiv(params.axes[2].outputs, tiling_.columns)),
        vectors_(ceilDiv(params.channels, kLanes)),
        linesOfCell_(params.axes[1].dilation == 1 ? Cells::kLines : 1),
        patch_(workspace.take<Vector>((params.axes[0].taps * tiling_.patchHeight + 1) * tiling_.patchWidth)),
        accumulators_(workspace.take<Vector>(kEpilogueRows + 2 * tiling_.columns)),
        weights_(workspace.take<Vector>(tapsOf(params.axes))),
        offsets_(workspace.take<int64_t>(tapsOf(params.axes))),
        epilogue_(params.epilogue, Cells::kAccumulators, workspace) {}

  int64_t tasks() const { return params_.images * params_.axes[0].outputs * down_ * across_ * vectors_; }
  int64_t work() const { return outputPixelsOf(params_) * vectors_ * (tapsOf(params_.axes) + 12); }

  void run(Range tasks) {
    const auto& [depth, height, width] = params_.axes;
    lines_ = 0;
    forCellLines([&](int64_t kz, int64_t, int64_t last) {
      for (int64_t kx = 0; kx < (tiling_.unrollsTaps ? 1 : params_.axes[2].taps); ++kx)
        offsets_[lines_++] =
            (kz * tiling_.patchHeight + last * params_.axes[1].dilation + 1) * tiling_.patchWidth +
            kx * params_.axes[2].dilation;
    });
    __builtin_memset(patch_, 0, tiling_.patchWidth * kVectorBytes);  // the line above the first
    for (int64_t task = tasks.begin; task < tasks.end;) {
      const int64_t index = task / vectors_, plane = index / across_ / down_;
      const Corner corner{plane / depth.outputs, plane % depth.outputs,
                          index / across_ % down_ * tiling_.rows, index % across_ * tiling_.columns};
      for (int64_t v = task % vectors_; v < vectors_ && task < tasks.end; ++v, ++task)
        runTile(corner, v * kLanes);
    }
  }

 private:
  using Vector = typename Cells::Vector;
  using Input = typename Cells::Input;
  static constexpr int64_t kEpilogueRows = 64;

  struct WindowLines {
    const int64_t* offsets;  // into the patch
    int64_t count, stride;
    const Vector* weights;  // for each line, its taps
  };

  // `Outputs` neighbours at a time, from lines of `Taps` adjoining taps. A `Stride` of 0 is that of `lines`.
  template <int Outputs, int Taps, int Stride>
  [[gnu::noinline]] static void slide(const WindowLines& given, const Vector* patch, Vector* results,
                                      int64_t count) {
    const WindowLines lines = given;
    const int64_t stride = Stride ? Stride : lines.stride;
    for (int64_t x = 0; x < count; x += Outputs, patch += Outputs * stride) {
      Vector accumulators[Outputs] = {};
      for (int64_t line = 0; line < lines.count; ++line) {
        const Vector *inputs = patch + lines.offsets[line], *weights = lines.weights + line * Taps;
        JITQUANT_UNROLL
        for (int tap = 0; tap < Taps; ++tap) {
          JITQUANT_UNROLL
          for (int i = 0; i < Outputs; ++i)
            accumulators[i] = Cells::add(accumulators[i], inputs[i * stride + tap], weights[tap]);
        }
      }
      JITQUANT_UNROLL
      for (int i = 0; i < Outputs; ++i) results[x + i] = accumulators[i];
    }
  }

  using Slide = void (*)(const WindowLines&, const Vector*, Vector*, int64_t);

  // Only quantized layers get the unrolled loops, to keep the library small.
  template <int Outputs>
  static Slide unrolledSlide(const Axis& axis) {
    if constexpr (sizeof(Input) == 1) {
      if (axis.dilation != 1 || axis.stride > 2) return nullptr;
      if (axis.taps == 3) return axis.stride == 1 ? slide<Outputs, 3, 1> : slide<Outputs, 3, 2>;
      if (axis.taps == 5) return axis.stride == 1 ? slide<Outputs, 5, 1> : slide<Outputs, 5, 2>;
      if (axis.taps == 7 && axis.stride == 1) return slide<Outputs, 7, 1>;
    }
    return nullptr;
  }

  // How the output is cut into tiles, whose patches fit L1 if the window allows it.
  struct Tiling {
    explicit Tiling(const ConvParams& params) {
      const int64_t patchVectors = cacheSizes().l1 * 5 / 8 / kVectorBytes;
      const auto& [depth, height, width] = params.axes;
      const int64_t unit = roundUp(width.outputs, 7) < roundUp(width.outputs, 8) ? 7 : 8;
      const Slide unrolled = unit == 7 ? unrolledSlide<7>(width) : unrolledSlide<8>(width);
      unrollsTaps = unrolled != nullptr;
      loop = unrolled ? unrolled : unit == 7 ? slide<7, 1, 0> : slide<8, 1, 0>;
      const int64_t units = height.outputs == 1 ? 32 : width.stride == 1 ? 4 : 2;
      columns = roundUp(min(width.outputs, max(units * unit, spanOf(width, 1) / width.stride)), unit);
      patchWidth = spanOf(width, columns);
      const int64_t fitting =
          (patchVectors / (patchWidth * depth.taps) - spanOf(height, 1)) / height.stride + 1;
      rows = ceilDiv(height.outputs,
                     ceilDiv(height.outputs, max(fitting, max(1, spanOf(height, 1) / height.stride))));
      patchHeight = spanOf(height, rows);
    }

    Slide loop;
    bool unrollsTaps;
    int64_t rows, columns, patchHeight, patchWidth;
  };

  // The first output of a tile.
  struct Corner {
    int64_t image, z, y, x;
  };

  void runTile(const Corner& corner, int64_t channel) {
    const auto& [depth, height, width] = params_.axes;
    const int64_t lanes = min(kLanes, params_.channels - channel);
    const int64_t rows = min(tiling_.rows, height.outputs - corner.y),
                  columns = min(tiling_.columns, width.outputs - corner.x);
    lanes == kLanes ? fillPatch<true>(corner, rows, channel) : fillPatch<false>(corner, rows, channel);

    epilogue_.select(channel, lanes, [&](int64_t, int64_t) {
      return staticScaling(params_.weights, channel, lanes, Cells::kLines > 1 ? kActivationOffset : 0);
    });
    const WindowLines lines{offsets_, lines_, width.stride, weights_};
    const Vector* patch = patch_;
    int64_t outputRow = outputRowOf(params_, corner.image, corner.z, corner.y, corner.x), pending = 0;
    for (int64_t i = 0; i < rows; ++i, patch += height.stride * tiling_.patchWidth) {
      tiling_.loop(lines, patch, accumulators_ + pending, columns);
      pending += columns;
      // Whole lines follow each other in the result, so one call of the epilogue takes several.
      if (columns == width.outputs && i + 1 < rows && pending < kEpilogueRows) continue;
      epilogue_.run({accumulators_, kVectorBytes, pending, outputRow});
      outputRow += max(pending, width.outputs);
      pending = 0;
    }
  }

  // Calls `body(kz, first, last)` on the lines of the window that share a cell.
  template <typename Body>
  void forCellLines(Body body) const {
    const int64_t planes = params_.axes[0].taps, lines = params_.axes[1].taps, step = linesOfCell_;
    for (int64_t kz = 0; kz < planes; ++kz) {
      for (int64_t first = 0; first < lines; first += step) body(kz, first, min(first + step, lines) - 1);
    }
  }

  // Widens the weights too.
  template <bool IsWhole>
  [[gnu::noinline]] void fillPatch(const Corner corner, int64_t rows, int64_t channel) {
    const Axis depth = params_.axes[0], height = params_.axes[1], width = params_.axes[2];
    const int64_t channels = params_.channels, lanes = IsWhole ? kLanes : channels - channel;
    const auto* taps = reinterpret_cast<const typename Cells::Weight*>(params_.weights.packed) + channel;
    Vector* weight = weights_;
    forCellLines([&](int64_t kz, int64_t first, int64_t last) {
      for (int64_t kx = 0; kx < width.taps; ++kx) {
        Vector cell{};
        for (int64_t ky = first; ky <= last; ++ky)
          cell = Cells::ofWeight(taps + ((kz * height.taps + ky) * width.taps + kx) * channels, lanes, cell);
        *weight++ = cell;
      }
    });

    const int64_t stride = params_.input.stride, span = tiling_.patchWidth,
                  left = width.origin + corner.x * width.stride;
    const int64_t begin = min(span, max(0, -left)), end = max(begin, min(span, width.inputs - left)),
                  lines = spanOf(height, rows);
    const Input* zeros = reinterpret_cast<const Input*>(params_.zeros) + channel;
    const bool padsZeros = params_.paddingMode == PaddingMode::Zeros;
    for (int64_t kz = 0; kz < depth.taps; ++kz) {
      const int64_t z = depth.origin + corner.z * depth.stride + kz * depth.dilation;
      Vector* cells = patch_ + (kz * tiling_.patchHeight + 1) * span;
      const Vector* above = patch_;
      for (int64_t y = height.origin + corner.y * height.stride, last = y + lines; y < last;
           ++y, above = cells, cells += span) {
        const uint8_t* line = inputLine(params_, corner.image, z, y);
        const auto pad = [&](int64_t x, int64_t stop) {
          for (; padsZeros && x < stop; ++x) cells[x] = Cells::ofInput(zeros, lanes, above[x]);
          for (; x < stop; ++x)
            cells[x] =
                Cells::ofInput(reinterpret_cast<const Input*>(inputPixel(params_, line, left + x)) + channel,
                               lanes, above[x]);
        };
        if (!line || begin == end) {
          pad(0, span);
          continue;
        }
        pad(0, begin);
        const Input* pixel = reinterpret_cast<const Input*>(line) + (left + begin) * stride + channel;
#pragma GCC unroll 2
        for (int64_t x = begin; x < end; ++x, pixel += stride)
          cells[x] = Cells::ofInput(pixel, lanes, above[x]);
        pad(end, span);
      }
    }
  }

  const ConvParams& params_;
  const Tiling tiling_;
  const int64_t down_, across_, vectors_, linesOfCell_;
  int64_t lines_ = 0;
  Vector *patch_, *accumulators_, *weights_;
  int64_t* offsets_;
  EpilogueKernel epilogue_;
};

struct DepthwiseSelector {
  static void select(const ConvParams& params, auto visit) {
    if (params.weights.type == WeightType::Float32)
      return visit(Tag<DepthwiseKernel<FloatCells<float, float>>>());
    if (params.weights.takesFloats) return visit(Tag<DepthwiseKernel<FloatCells<float, uint8_t>>>());
#ifdef JITQUANT_HAS_DOT4
    if (SquareDepthwiseKernel::takes(params)) return visit(Tag<SquareDepthwiseKernel>());
    visit(Tag<DepthwiseKernel<WordCells>>());
#else
    visit(Tag<DepthwiseKernel<FloatCells<uint8_t, uint8_t>>>());
#endif
  }
};

}  // namespace
}  // namespace jitquant::runtime
