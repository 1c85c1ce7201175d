// Pools and resizing: each output is the maximum or a weighted sum of some inputs.
#pragma once

#include "runtime/kernels/common/epilogue.h"

namespace jitquant::runtime {
namespace {

inline int64_t maxTapsOf(const Taps& axis) {
  int64_t taps = 0;
  for (int64_t i = 0; i < axis.outputs; ++i) taps = max(taps, axis.starts[i + 1] - axis.starts[i]);
  return taps;
}

class ResampleKernel {
 public:
  ResampleKernel(const ResampleParams& params, int64_t, Workspace& workspace)
      : params_(params),
        pixels_(params.images * params.axes[0].outputs * params.axes[1].outputs * params.axes[2].outputs),
        channelBlocks_(ceilDiv(params.channels, kEpilogueWidth)),
        values_(workspace.take<Floats>(kChunkRows * kEpilogueVectors)),
        lines_(workspace.take<Line>(maxTapsOf(params.axes[0]) * maxTapsOf(params.axes[1]))),
        epilogue_(params.epilogue, TileType::Float, workspace) {}

  int64_t tasks() const { return ceilDiv(pixels_, kChunkRows) * channelBlocks_; }

  int64_t work() const {
    int64_t work = 3 * params_.images * ceilDiv(params_.channels, kLanes);
    for (const Taps& axis : params_.axes) work *= axis.starts[axis.outputs];
    return work;
  }

  void run(Range tasks) {
    const bool picks = onlyPicksValues();
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      const int64_t first = task / channelBlocks_ * kChunkRows, rows = min(kChunkRows, pixels_ - first),
                    channel = task % channelBlocks_ * kEpilogueWidth,
                    width = min(kEpilogueWidth, params_.channels - channel);
      forOutputLines(first, rows, [&](const Piece& piece) {
        if (picks) return pickValues(piece, first + piece.row, channel, width);
        for (int64_t start = 0, vectors; start < width; start += vectors * kLanes) {
          vectors = width - start == 4 * kLanes ? 4 : width - start >= 2 * kLanes ? 2 : 1;
          const auto reducer = vectors == 1   ? reducerFor<1>()
                               : vectors == 2 ? reducerFor<2>()
                                              : reducerFor<4>();
          (this->*reducer)(piece, channel + start, width - start,
                           values_ + piece.row * kEpilogueVectors + start / kLanes);
        }
      });
      if (picks) continue;
      epilogue_.select(channel, width, [](int64_t, int64_t) { return Scaling(); });
      epilogue_.run({values_, kEpilogueVectors * kVectorBytes, rows, first});
    }
  }

 private:
  static constexpr int64_t kChunkRows = 64;

  // A line of the input, by the offset of its first element.
  struct Line {
    int64_t offset;
    float weight;
  };

  // `count` outputs of one line from `x` on, which start at `row` of the chunk and read the first `lines` of
  // lines_.
  struct Piece {
    int64_t row, x, count, lines;
  };

  template <typename Body>
  void forOutputLines(int64_t first, int64_t rows, Body body) {
    const auto& [depth, height, width] = params_.axes;
    for (int64_t row = 0, line = first / width.outputs, x = first % width.outputs; row < rows;
         ++line, x = 0) {
      const int64_t y = line % height.outputs, z = line / height.outputs % depth.outputs,
                    image = line / height.outputs / depth.outputs;
      Piece piece{row, x, min(rows - row, width.outputs - x), 0};
      for (int64_t i = depth.starts[z]; i < depth.starts[z + 1]; ++i) {
        for (int64_t j = height.starts[y]; j < height.starts[y + 1]; ++j) {
          const int64_t own =
              (image * depth.inputs + depth.positions[i]) * height.inputs + height.positions[j];
          lines_[piece.lines++] = {own * width.inputs * params_.input.stride,
                                   depth.weights[i] * height.weights[j]};
        }
      }
      body(piece);
      row += piece.count;
    }
  }

  // The maximum of quantized values that keep their qparams needs no floats.
  bool onlyPicksValues() const {
    const Epilogue& epilogue = params_.epilogue;
    const QParams &from = params_.input.qparams, &to = epilogue.output.qparams;
    const int64_t bytes = params_.channels * sizeof(float);
    return params_.takesMaximum && from.scales && to.scales && epilogue.activation == Activation::None &&
           epilogue.combine == Combine::None && !epilogue.program &&
           __builtin_memcmp(from.scales, to.scales, bytes) == 0 &&
           __builtin_memcmp(from.zeroPoints, to.zeroPoints, bytes) == 0;
  }

  void pickValues(const Piece piece, int64_t outputRow, int64_t channel, int64_t width) const {
    const Taps across = params_.axes[2];
    const Line* lines = lines_;
    const int64_t stride = params_.input.stride, outputStride = params_.epilogue.output.stride;
    const uint8_t* input = static_cast<const uint8_t*>(params_.input.data) + channel;
    uint8_t* to = static_cast<uint8_t*>(params_.epilogue.output.data) + outputRow * outputStride + channel;
    for (int64_t x = piece.x; x < piece.x + piece.count; ++x, to += outputStride) {
      Bytes largest{};
      for (int64_t k = across.starts[x], end = across.starts[x + 1]; k < end; ++k) {
        const uint8_t* column = input + across.positions[k] * stride;
        for (int64_t i = 0; i < piece.lines; ++i) {
          const uint8_t* pixel = column + lines[i].offset;
          const auto values = Bytes(width == kVectorBytes ? loadInts(pixel) : loadBytes(pixel, width));
          largest = values > largest ? values : largest;
        }
      }
      width == kVectorBytes ? storeInts(to, Ints(largest)) : storeBytes(to, Ints(largest), width);
    }
  }

  // Only a single vector may be less than whole.
  template <int Vectors, bool Maximum, typename Element>
  void reduceWindows(const Piece piece, int64_t channel, int64_t width, Floats* results) const {
    const Taps across = params_.axes[2];
    const Line* lines = lines_;
    const QParams qparams = params_.input.qparams;
    const int64_t stride = params_.input.stride, lanes = Vectors == 1 ? width : kLanes;
    const Element* input = static_cast<const Element*>(params_.input.data) + channel;
    for (int64_t x = piece.x; x < piece.x + piece.count; ++x, results += kEpilogueVectors) {
      Floats values[Vectors];
      JITQUANT_UNROLL
      for (Floats& value : values) value = splat(Maximum ? -kInfinity : 0);
      float total = 0;
      for (int64_t i = 0; i < piece.lines; ++i) {
        float lineTotal = 0;
        for (int64_t k = across.starts[x], end = across.starts[x + 1]; k < end; ++k) {
          const float weight = lines[i].weight * across.weights[k];
          const Element* pixel = input + lines[i].offset + across.positions[k] * stride;
          lineTotal += weight;
          JITQUANT_UNROLL
          for (int v = 0; v < Vectors; ++v) {
            const Floats own = load(pixel + v * kLanes, lanes);
            if constexpr (!Maximum) values[v] = fma(own, splat(weight), values[v]);
            if constexpr (Maximum)
              values[v] = sizeof(Element) == 1 ? max(own, values[v]) : own != own ? own : max(own, values[v]);
          }
        }
        total += lineTotal;
      }
      JITQUANT_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        if constexpr (sizeof(Element) == 1) {
          const Floats zeroPoint = load(qparams.zeroPoints + channel + v * kLanes, lanes);
          values[v] = (values[v] - zeroPoint * (Maximum ? 1 : total)) *
                      load(qparams.scales + channel + v * kLanes, lanes);
        }
        results[v] = values[v];
      }
    }
  }

  using Reducer = void (ResampleKernel::*)(Piece, int64_t, int64_t, Floats*) const;

  template <int Vectors>
  Reducer reducerFor() const {
    if (params_.input.qparams.scales)
      return params_.takesMaximum ? &ResampleKernel::reduceWindows<Vectors, true, uint8_t>
                                  : &ResampleKernel::reduceWindows<Vectors, false, uint8_t>;
    return params_.takesMaximum ? &ResampleKernel::reduceWindows<Vectors, true, float>
                                : &ResampleKernel::reduceWindows<Vectors, false, float>;
  }

  const ResampleParams& params_;
  const int64_t pixels_, channelBlocks_;
  Floats* values_;
  Line* lines_;
  EpilogueKernel epilogue_;
};

}  // namespace
}  // namespace jitquant::runtime
