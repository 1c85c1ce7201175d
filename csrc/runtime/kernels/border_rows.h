// The M blocks of a convolution on a small image, where many taps fall on padding: 18% of a 3 x 3 window's on
// 7 x 7 pixels. If the zero point makes those add nothing, as after a ReLU, the microkernel skips each tap
// that is padding for its whole tile. So the indirection buffer has an entry for each tap, and the pixels of
// each border come first, in whole tiles:
//
//     0 0 0 1
//     3 . . 1
//     3 . . 1
//     3 2 2 2
#pragma once

#include "runtime/kernels/gemm.h"
#include "runtime/kernels/windows.h"

namespace jitquant::runtime {
namespace {

class BorderRows {
 public:
  using Params = ConvParams;

  // On a Zen 4 it gains up to 18% on 512 channels of 7 x 7 pixels, and only 1% on 128 of 28 x 28.
  static bool takes(const Params& params) {
    const auto& [depth, height, width] = params.axes;
    if (!params.input.qparams.scales || params.paddingMode != PaddingMode::Zeros || params.groups > 1 ||
        params.channels < 128 || params.channels % kKAlignment != 0 || depth.taps > 1 || isPadded(depth) ||
        !isPadded(height) || width.outputs > 32 || isScattered(params))
      return false;
    int differences = 0;
    for (int64_t i = 0; i < params.channels; ++i) differences |= params.zeros[i] ^ kActivationOffset;
    return differences == 0;
  }

  static int64_t rowsOf(const Params& params) { return outputPixelsOf(params); }
  static int64_t matricesOf(const Params&) { return 1; }
  static int64_t cachedRowBytesOf(const Params& params) {
    return params.channels * params.axes[1].stride * params.axes[2].stride;
  }

  BorderRows(const Params& params, int64_t blockRows, int64_t, Workspace& workspace)
      : params_(params),
        blockRows_(blockRows),
        taps_(tapsOf(params.axes)),
        starts_(workspace.take<const uint8_t*>(blockRows * taps_)),
        moves_(workspace.take<int64_t>(blockRows)),
        sides_(workspace.take<uint8_t>(blockRows)) {}

  RowLayout layout() const {
    return {.blocks = ceilDiv(rowsOf(params_), blockRows_), .segments = taps_, .reordersRows = true};
  }

  RowBlock pack(int64_t, int64_t index) {
    run_ = {0, min(blockRows_, rowsOf(params_) - index * blockRows_), index * blockRows_};
    int64_t counts[kInterior + 1] = {}, next[kInterior + 1] = {};
    forPixels([&](int64_t row, int64_t, int64_t y, int64_t x) { ++counts[sides_[row] = sideOf(y, x)]; });
    for (int side = 0; side < kInterior; ++side)
      next[side + 1] = next[side] + (counts[side] -= counts[side] % kMR);
    forPixels([&](int64_t row, int64_t plane, int64_t y, int64_t x) {
      const int64_t place = next[counts[sides_[row]]-- > 0 ? sides_[row] : kInterior]++;
      moves_[place] = row - place;
      pointAtTaps(plane, y, x, starts_ + place * taps_);
    });
    return {.count = run_.count,
            .starts = starts_,
            .runs = &run_,
            .runCount = 1,
            .zeros = params_.zeros,
            .moves = moves_};
  }

 private:
  static constexpr uint8_t kInterior = 4;

  // Calls `body(row, plane, y, x)` on the block's pixels, with the first position of each window.
  template <typename Body>
  void forPixels(Body body) const {
    const auto& [depth, height, width] = params_.axes;
    for (int64_t row = 0, line = run_.outputRow / width.outputs, x = run_.outputRow % width.outputs;
         row < run_.count; ++line, x = 0) {
      const int64_t outer = line / height.outputs,
                    plane = outer / depth.outputs * depth.inputs + depth.origin +
                            outer % depth.outputs * depth.stride,
                    y = height.origin + line % height.outputs * height.stride;
      for (; x < width.outputs && row < run_.count; ++x, ++row)
        body(row, plane, y, width.origin + x * width.stride);
    }
  }

  uint8_t sideOf(int64_t y, int64_t x) const {
    const auto& [depth, height, width] = params_.axes;
    const bool isOver[] = {y<0, x + spanOf(width, 1)> width.inputs, y + spanOf(height, 1) > height.inputs,
                           x < 0};
    uint8_t side = 0;
    while (side < kInterior && (!isOver[side] || isOver[(side + 1) % kInterior])) ++side;
    return side;
  }

  void pointAtTaps(int64_t plane, int64_t top, int64_t left, const uint8_t** starts) const {
    const Axis height = params_.axes[1], width = params_.axes[2];
    const auto* input = static_cast<const uint8_t*>(params_.input.data);
    const uint8_t* zeros = params_.zeros;
    const int64_t stride = params_.input.stride;
    for (int64_t ky = 0, y = top; ky < height.taps; ++ky, y += height.dilation) {
      for (int64_t kx = 0, x = left; kx < width.taps; ++kx, x += width.dilation) {
        const bool isInside = y >= 0 && y < height.inputs && x >= 0 && x < width.inputs;
        *starts++ = isInside ? input + ((plane * height.inputs + y) * width.inputs + x) * stride : zeros;
      }
    }
  }

  const Params& params_;
  const int64_t blockRows_, taps_;
  const uint8_t** starts_;
  int64_t* moves_;
  uint8_t* sides_;
  RowRun run_{};
};

}  // namespace
}  // namespace jitquant::runtime
