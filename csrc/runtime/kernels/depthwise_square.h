// The usual depthwise convolutions: uint8, with a square window of 3, 5 or 7. The bytes of up to four input
// lines are interleaved in registers, so that one dot product takes a column of the window for a vector of
// channels. Each interleaved column serves all the outputs of a tile that it reaches.
#pragma once

#include "runtime/kernels/common/epilogue.h"
#include "runtime/kernels/windows.h"

namespace jitquant::runtime {
namespace {

class SquareDepthwiseKernel {
 public:
  static bool takes(const ConvParams& params) {
    const auto& [depth, height, width] = params.axes;
    return params.input.qparams.scales && params.channels >= kBlockChannels &&
           params.paddingMode == PaddingMode::Zeros && depth.taps == 1 && height.taps == width.taps &&
           width.dilation == 1 && slideFor<kOutputs>(width);
  }

  SquareDepthwiseKernel(const ConvParams& params, int64_t, Workspace& workspace)
      : params_(params),
        size_(params.axes[2].taps),
        channelBlocks_(params.channels / kBlockChannels),
        bandLines_(bandLinesOf(params)),
        bands_(ceilDiv(params.axes[1].outputs, bandLines_)),
        zeroLine_(workspace.take<uint8_t>(params.axes[2].inputs * params.input.stride)),
        accumulators_(workspace.take<Cells>(kEpilogueRows + params.axes[2].outputs + kOutputs)),
        epilogue_(params.epilogue, TileType::Int32, workspace) {}

  int64_t tasks() const { return params_.images * params_.axes[0].outputs * bands_ * channelBlocks_; }
  int64_t work() const {
    return outputPixelsOf(params_) * channelBlocks_ * 2 * (size_ * ceilDiv(size_, 4) + 5);
  }

  void run(Range tasks) {
    const auto& [depth, height, width] = params_.axes;
    for (int64_t x = 0; (isPadded(depth) || isPadded(height)) && x < width.inputs; ++x)
      copyBytes(zeroLine_ + x * params_.input.stride, params_.zeros, params_.channels);
    const bool isShorter = roundUp(width.outputs, kOutputs - 1) < roundUp(width.outputs, kOutputs);
    slide_ = isShorter ? slideFor<kOutputs - 1>(width) : slideFor<kOutputs>(width);
    for (int64_t task = tasks.begin; task < tasks.end;) {
      const int64_t band = task / channelBlocks_, plane = band / bands_;
      const Band at{plane / depth.outputs, plane % depth.outputs, band % bands_ * bandLines_};
      for (int64_t block = task % channelBlocks_; block < channelBlocks_ && task < tasks.end;
           ++block, ++task) {
        runChannels(at, block * kBlockChannels);
        // The last channels overlap the block before them, so that no load passes a pixel's end.
        if (block == channelBlocks_ - 1 && params_.channels % kBlockChannels != 0)
          runChannels(at, params_.channels - kBlockChannels);
      }
    }
  }

 private:
  static constexpr int kOutputs = kRegisters / 4, kMaxSize = 7;
  static constexpr int64_t kBlockChannels = 2 * kLanes, kEpilogueRows = 64;

  // For each channel of a block, a word with its bytes of four lines.
  using Cells = Ints[2];

  struct Band {
    int64_t image, z, y;
  };

  // One line of outputs, for one block of channels.
  struct Line {
    Cells weights[2][kMaxSize], zeros;
    RequantizedRows requantized;  // without an output, the accumulators are stored
    Cells* accumulators;
    const uint8_t* inputs[kMaxSize];
    int64_t origin, inputCount, outputCount, stride;
  };

  // Adds the products of `Lines` lines of the window. `first` is the tile's first column of the input.
  template <int Size, int Stride, int Lines, int Outputs>
  [[gnu::always_inline]] static void accumulate(const Line& line, int group, int64_t first,
                                                Ints (&accumulators)[Outputs][2]) {
    const uint8_t* inputs[4] = {};
    JITQUANT_UNROLL
    for (int i = 0; i < Lines; ++i) inputs[i] = line.inputs[4 * group + i];
    const int64_t stride = line.stride;
    int64_t offset = first * stride;
    JITQUANT_UNROLL
    for (int column = 0; column < (Outputs - 1) * Stride + Size; ++column, offset += stride) {
      Cells cells = {line.zeros[0], line.zeros[1]};
      if (__builtin_expect(static_cast<uint64_t>(first + column) < static_cast<uint64_t>(line.inputCount),
                           1)) {
        if constexpr (Lines == 1) {
          cells[0] = widen(inputs[0] + offset), cells[1] = widen(inputs[0] + offset + kLanes);
        } else {
          interleave<Lines>(inputs, offset, cells);
        }
        cells[0] = forDot(cells[0]), cells[1] = forDot(cells[1]);
      }
      JITQUANT_UNROLL
      for (int i = 0; i < Outputs; ++i) {
        const int tap = column - i * Stride;
        if (tap < 0 || tap >= Size) continue;
        accumulators[i][0] = dot(accumulators[i][0], cells[0], line.weights[group][tap][0]);
        accumulators[i][1] = dot(accumulators[i][1], cells[1], line.weights[group][tap][1]);
      }
    }
  }

  template <int Size, int Stride, int Outputs>
  [[gnu::noinline, gnu::flatten]] static void slide(const Line& line) {
    for (int64_t x = 0; x < line.outputCount; x += Outputs) {
      Ints accumulators[Outputs][2] = {};
      accumulate<Size, Stride, min(4, Size)>(line, 0, line.origin + x * Stride, accumulators);
      if constexpr (Size > 4)
        accumulate<Size, Stride, Size - 4>(line, 1, line.origin + x * Stride, accumulators);
      if (const RequantizedRows& to = line.requantized; to.output) {
        requantizeTile(accumulators, to, to.output + x * to.stride, line.outputCount - x,
                       [](int i) { return i; });
        continue;
      }
      JITQUANT_UNROLL
      for (int i = 0; i < 2 * Outputs; ++i) line.accumulators[x + i / 2][i % 2] = accumulators[i / 2][i % 2];
    }
  }

  using Slide = void (*)(const Line&);

  template <int Outputs>
  static Slide slideFor(const Axis& axis) {
    if (axis.stride > 2) return nullptr;
    if (axis.taps == 3) return axis.stride == 1 ? slide<3, 1, Outputs> : slide<3, 2, Outputs>;
    if (axis.taps == 5) return axis.stride == 1 ? slide<5, 1, Outputs> : slide<5, 2, Outputs>;
    return axis.taps == 7 && axis.stride == 1 ? slide<7, 1, Outputs> : nullptr;
  }

  // Neighbouring blocks of channels share their cache lines, so those of a band should stay in L1.
  static int64_t bandLinesOf(const ConvParams& params) {
    const auto& [depth, height, width] = params.axes;
    const int64_t fitting =
        (cacheSizes().l1 * 3 / 4 / kCacheLine / width.inputs - spanOf(height, 1)) / height.stride + 1;
    return ceilDiv(height.outputs, ceilDiv(height.outputs, max(2, fitting)));
  }

  void interleaveWeights(int64_t channel, Line& line) const {
    static constexpr uint8_t kNoWeights[kBlockChannels] = {};
    const int64_t channels = params_.channels;
    for (int64_t ky = 0; ky < size_; ky += 4) {
      for (int64_t kx = 0; kx < size_; ++kx) {
        const uint8_t* taps[4];
        JITQUANT_UNROLL
        for (int i = 0; i < 4; ++i)
          taps[i] = ky + i < size_ ? params_.weights.packed + ((ky + i) * size_ + kx) * channels + channel
                                   : kNoWeights;
        interleave<4>(taps, 0, line.weights[ky / 4][kx]);
      }
    }
    const uint8_t* zeros = params_.zeros + channel;
    interleave<4>({zeros, zeros, zeros, zeros}, 0, line.zeros);
    for (Ints& cell : line.zeros) cell = forDot(cell);
  }

  void runChannels(const Band& band, int64_t channel) {
    const auto& [depth, height, width] = params_.axes;
    epilogue_.select(channel, kBlockChannels, [&](int64_t first, int64_t lanes) {
      return staticScaling(params_.weights, first, lanes, kActivationOffset);
    });
    int64_t outputRow = outputRowOf(params_, band.image, band.z, band.y, 0), pending = 0;
    Line line;
    interleaveWeights(channel, line);
    line.requantized = epilogue_.requantizedRows(outputRow);
    line.origin = width.origin, line.inputCount = width.inputs, line.outputCount = width.outputs;
    line.stride = params_.input.stride;
    const uint8_t* plane = inputLine(params_, band.image, depth.origin + band.z * depth.stride, 0);
    for (int64_t y = band.y, end = min(y + bandLines_, height.outputs); y < end; ++y) {
      for (int64_t ky = 0, at = height.origin + y * height.stride; ky < size_; ++ky, at += height.dilation)
        line.inputs[ky] =
            (plane && at >= 0 && at < height.inputs ? plane + at * width.inputs * line.stride : zeroLine_) +
            channel;
      line.accumulators = accumulators_ + pending;
      slide_(line);
      if (line.requantized.output) {
        line.requantized.output += width.outputs * line.requantized.stride;
      } else if ((pending += width.outputs) >= kEpilogueRows || y + 1 == end) {
        epilogue_.run({accumulators_, sizeof(Cells), pending, outputRow});
        outputRow += pending, pending = 0;
      }
    }
  }

  const ConvParams& params_;
  const int64_t size_, channelBlocks_, bandLines_, bands_;
  uint8_t* zeroLine_;
  Cells* accumulators_;
  Slide slide_ = nullptr;
  EpilogueKernel epilogue_;
};

}  // namespace
}  // namespace jitquant::runtime
