// The M blocks of a convolution for a microkernel that reads rows by stride, without im2col. A block copies
// the patch of the input that its windows cover, with its padding. The windows of a line then lie one stride
// apart, and those of the next line continue at that stride after a few rows that are dropped:
//
//     padded input, 3 x 3 window     rows of the block; each tap is a fixed offset from its row
//       . . . . . .                    0  1  2  3  -  -
//       . a b c d .                    6  7  8  9  -  -
//       . e f g h .
//       . . . . . .
//
// With a stride in height, the lines are sorted by their remainder, so that the same holds.
#pragma once

#include "runtime/kernels/gemm.h"
#include "runtime/kernels/windows.h"

namespace jitquant::runtime {
namespace {

// A block is `planes` x `lines` x `columns` outputs, where each image has one plane for each output in depth.
struct PatchShape {
  PatchShape(const ConvParams& params, int64_t blockRows, int64_t tileRows) {
    const auto& [depth, height, width] = params.axes;
    const auto evenly = [](int64_t whole, int64_t part) {
      return ceilDiv(whole, ceilDiv(whole, max(1, part)));
    };
    pixelBytes = params.channels / params.groups;
    segmentsOfLine = width.dilation == 1 ? 1 : width.taps;
    segmentBytes = width.taps * pixelBytes / segmentsOfLine;
    segments = depth.taps * height.taps * segmentsOfLine;
    columns = height.outputs == 1 ? min(width.outputs, blockRows) : evenly(width.outputs, blockRows / 2);
    lines = evenly(height.outputs, blockRows / columns);
    pitch = ceilDiv(spanOf(width, columns), width.stride);
    planes = lines == height.outputs && columns == width.outputs
                 ? evenly(params.images * depth.outputs, blockRows / rowsOf(lines, columns, tileRows))
                 : 1;
    remainders = min(height.stride, spanOf(height, 1));
    linesOfRemainder = lines + (spanOf(height, 1) - 1) / height.stride;
    lineBytes = pitch * width.stride * pixelBytes;
    planeBytes = depth.taps * remainders * linesOfRemainder * lineBytes;
  }

  // Those of one plane, with the dropped ones.
  int64_t rowsOf(int64_t someLines, int64_t someColumns, int64_t tileRows) const {
    return roundUp((someLines - 1) * pitch + someColumns, tileRows);
  }

  int64_t pixelBytes, segmentsOfLine, segmentBytes, segments;
  int64_t planes, lines, columns;
  int64_t pitch;  // the rows from one line to the next
  int64_t remainders, linesOfRemainder, lineBytes, planeBytes;
};

class PatchRows {
 public:
  using Params = ConvParams;

  static int64_t rowsOf(const Params& params) { return outputPixelsOf(params); }
  static int64_t matricesOf(const Params& params) { return params.groups; }

  PatchRows(const Params& params, int64_t blockRows, int64_t tileRows, Workspace& workspace)
      : params_(params),
        shape_(params, blockRows, tileRows),
        tileRows_(tileRows),
        stride_(params.axes[2].stride * shape_.pixelBytes),
        down_(ceilDiv(params.axes[1].outputs, shape_.lines)),
        across_(ceilDiv(params.axes[2].outputs, shape_.columns)),
        patch_(workspace.take<uint8_t>(shape_.planes * shape_.planeBytes + tileRows * stride_ + kSlackBytes)),
        offsets_(workspace.take<int64_t>(shape_.segments)),
        starts_(workspace.take<const uint8_t*>(shape_.planes *
                                               shape_.rowsOf(shape_.lines, shape_.columns, tileRows) /
                                               tileRows * shape_.segments)),
        runs_(workspace.take<RowRun>(shape_.planes * shape_.lines)) {}

  RowLayout layout() const {
    return {ceilDiv(params_.images * params_.axes[0].outputs, shape_.planes) * down_ * across_,
            shape_.segments,
            false,
            params_.weights.n,
            isScattered(params_),
            params_.axes[2].resultStep};
  }

  RowBlock pack(int64_t group, int64_t index) {
    const auto& [depth, height, width] = params_.axes;
    const int64_t x = index % across_ * shape_.columns, y = index / across_ % down_ * shape_.lines,
                  firstPlane = index / across_ / down_ * shape_.planes;
    const int64_t columns = min(shape_.columns, width.outputs - x),
                  lines = min(shape_.lines, height.outputs - y),
                  planes = min(shape_.planes, params_.images * depth.outputs - firstPlane),
                  planeRows = shape_.rowsOf(lines, columns, tileRows_);
    findOffsets();
    const uint8_t** starts = starts_;
    for (int64_t plane = 0; plane < planes; ++plane) {
      const int64_t image = (firstPlane + plane) / depth.outputs, z = (firstPlane + plane) % depth.outputs;
      uint8_t* patch = patch_ + plane * shape_.planeBytes;
      for (int64_t kz = 0; kz < depth.taps; ++kz) {
        for (int64_t i = 0; i < spanOf(height, lines); ++i) {
          if (i % height.stride >= shape_.remainders) continue;
          const uint8_t* line =
              inputLine(params_, image, depth.origin + z * depth.stride + kz * depth.dilation,
                        height.origin + y * height.stride + i);
          copyLine(patch + offsetOfLine(kz, i), line, group, width.origin + x * width.stride,
                   spanOf(width, columns));
        }
      }
      for (int64_t row = 0; row < planeRows; row += tileRows_) {
        for (int64_t segment = 0; segment < shape_.segments; ++segment)
          *starts++ = patch + row * stride_ + offsets_[segment];
      }
      for (int64_t i = 0; i < lines; ++i)
        runs_[plane * lines + i] = {plane * planeRows + i * shape_.pitch, columns,
                                    outputRowOf(params_, image, z, y + i, x)};
    }
    return {planes * planeRows, starts_, stride_, runs_, planes * lines};
  }

 private:
  int64_t offsetOfLine(int64_t kz, int64_t line) const {
    const int64_t stride = params_.axes[1].stride;
    return ((kz * shape_.remainders + line % stride) * shape_.linesOfRemainder + line / stride) *
           shape_.lineBytes;
  }

  void findOffsets() {
    const auto& [depth, height, width] = params_.axes;
    int64_t* offset = offsets_;
    for (int64_t kz = 0; kz < depth.taps; ++kz) {
      for (int64_t ky = 0; ky < height.taps; ++ky) {
        for (int64_t kx = 0; kx < shape_.segmentsOfLine; ++kx)
          *offset++ = offsetOfLine(kz, ky * height.dilation) + kx * width.dilation * shape_.pixelBytes;
      }
    }
  }

  void copyLine(uint8_t* to, const uint8_t* line, int64_t group, int64_t x, int64_t count) const {
    const int64_t bytes = shape_.pixelBytes, inputs = params_.axes[2].inputs;
    const bool isDense = line && params_.input.stride == bytes;
    for (const int64_t end = x + count; x < end;) {
      const uint8_t* pixel = inputPixel(params_, line, x);
      const int64_t pixels = isDense && x >= 0 && x < inputs ? min(end, inputs) - x : 1;
      copyBytes(to, (pixel ? pixel : params_.zeros) + group * bytes, pixels * bytes);
      to += pixels * bytes, x += pixels;
    }
  }

  const Params& params_;
  const PatchShape shape_;
  const int64_t tileRows_, stride_, down_, across_;
  uint8_t* patch_;
  int64_t* offsets_;  // of each segment from the start of its row
  const uint8_t** starts_;
  RowRun* runs_;
};

}  // namespace
}  // namespace jitquant::runtime
