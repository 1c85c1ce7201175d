// The M blocks of a convolution, with one row for each window. An indirection buffer points at the lines of
// the windows where they lie, if the microkernel can read them there. Else im2col copies them, one block at a
// time. Neither the padded input nor all of its windows ever exist.
#pragma once

#include "runtime/kernels/gemm.h"
#include "runtime/kernels/windows.h"

namespace jitquant::runtime {
namespace {

class Im2colRows {
 public:
  using Params = ConvParams;

  static int64_t rowsOf(const Params& params) { return outputPixelsOf(params); }
  static int64_t matricesOf(const Params& params) { return params.groups; }

  Im2colRows(const Params& params, int64_t blockRows, int64_t tileRows, Workspace& workspace)
      : params_(params),
        width_(params.axes[2]),
        blockRows_(blockRows),
        tileRows_(tileRows),
        pixelBytes_(params.input.stride * elementBytesOf(params.input.qparams)),
        tapBytes_(params.channels / params.groups * elementBytesOf(params.input.qparams)),
        stride_(rowStrideOf(params.weights)),
        lineBytes_(width_.taps * tapBytes_),
        lines_(params.axes[0].taps * params.axes[1].taps),
        isPerWindow_(!params.input.qparams.scales && !params.weights.takesFloats),
        tapsAdjoin_(width_.taps == 1 || (tapBytes_ == pixelBytes_ && width_.dilation == 1)),
        // Shorter lines cost more in the microkernel's loop over segments than their copy does.
        isIndirect_(!tileRows && tapsAdjoin_ && !isPerWindow_ &&
                    (params.weights.takesFloats || lineBytes_ % kKAlignment == 0) &&
                    (lines_ == 1 || lineBytes_ >= 32)),
        isScattered_(isScattered(params)),
        inputEnd_(addressOf(params.input,
                            params.images * params.axes[0].inputs * params.axes[1].inputs * width_.inputs - 1,
                            params.channels)),
        copies_(workspace.take<uint8_t>(rowBufferBytes(blockRows, stride_, tileRows))),
        zeroLine_(workspace.take<uint8_t>(isIndirect_ ? lineBytes_ + kSlackBytes : 0)),
        starts_(workspace.take<const uint8_t*>(blockRows * (isIndirect_ ? lines_ : 1))),
        floats_(workspace.take<float>(isPerWindow_ ? 4 * params.weights.k + kSlackBytes : 0)),
        qparams_(workspace.take<RowQParams>(isPerWindow_ ? blockRows : 0)),
        runs_(workspace.take<RowRun>(isScattered_ ? blockRows / width_.outputs + 2 : 1)) {}

  RowLayout layout() const {
    return {ceilDiv(rowsOf(params_), blockRows_),
            isIndirect_ ? lines_ : 1,
            isPerWindow_,
            params_.weights.n,
            isScattered_,
            width_.resultStep};
  }

  RowBlock pack(int64_t group, int64_t index) {
    const auto& [depth, height, width] = params_.axes;
    const int64_t first = index * blockRows_, count = min(blockRows_, rowsOf(params_) - first),
                  line = first / width.outputs;
    RowBlock block{count, starts_, stride_, runs_, isScattered_ ? 0 : 1, isPerWindow_ ? qparams_ : nullptr};
    runs_[0] = {0, count, first};
    Line at{line / height.outputs / depth.outputs, line / height.outputs % depth.outputs,
            line % height.outputs, group};
    if (tileRows_ && pointAtTiles(at, first % width.outputs, block)) return block;
    if (isIndirect_ && (isPadded(depth) || isPadded(height))) block.zeros = fillZeroLine(group);
    if (!isIndirect_) pointAtRows(copies_, count, stride_, tileRows_, starts_);
    if (isPerWindow_ && params_.gains && !scaling_.gains) spreadGains();
    for (int64_t row = 0, x = first % width.outputs, length; row < count; row += length, x = 0) {
      length = min(count - row, width.outputs - x);
      if (isScattered_)
        runs_[block.runCount++] = {row, length, outputRowOf(params_, at.image, at.z, at.y, x)};
      uint8_t* copies = copies_ + row * stride_;
      if (isIndirect_) {
        pointAtWindows(at, x, length, copies, starts_ + row * lines_);
      } else {
        isPerWindow_ ? quantizeWindows(at, x, length, copies, qparams_ + row)
                     : copyWindows(at, x, length, copies);
      }
      if (++at.y < height.outputs) continue;
      at.y = 0;
      if (++at.z == depth.outputs) at = {at.image + 1, 0, 0, group};
    }
    return block;
  }

 private:
  // One line of the output.
  struct Line {
    int64_t image, z, y, group;
  };

  // Of `count` outputs of a line, whose first window starts at `start`, those from `inner` up to `outer` need
  // no padding in width.
  struct Interior {
    int64_t start, count, inner, outer;

    template <typename Body>
    void forBorders(Body body) const {
      for (int64_t i = inner > 0 ? 0 : outer; i < count; i = i + 1 == inner ? outer : i + 1) body(i);
    }
  };

  Interior interiorOf(int64_t x, int64_t count) const {
    const int64_t start = width_.origin + x * width_.stride, reach = (width_.taps - 1) * width_.dilation;
    const int64_t inner = min(count, ceilDiv(max(0, -start), width_.stride));
    return {start, count, inner,
            max(inner, min(count, ceilDiv(max(0, width_.inputs - start - reach), width_.stride)))};
  }

  // Calls `body(index, start)` on the lines of the input that the windows cross. One of zeros has no start.
  template <typename Body>
  void forInputLines(const Line& at, Body body) const {
    const auto& [depth, height, width] = params_.axes;
    for (int64_t kz = 0, index = 0; kz < depth.taps; ++kz) {
      for (int64_t ky = 0; ky < height.taps; ++ky, ++index) {
        const uint8_t* line =
            inputLine(params_, at.image, depth.origin + at.z * depth.stride + kz * depth.dilation,
                      height.origin + at.y * height.stride + ky * height.dilation);
        body(index, line ? line + at.group * tapBytes_ : nullptr);
      }
    }
  }

  // The windows of a block within one line, as of a pointwise convolution, are one stride apart as they lie.
  bool pointAtTiles(const Line& at, int64_t x, RowBlock& block) const {
    const Interior interior = interiorOf(x, block.count);
    if (lines_ > 1 || !tapsAdjoin_ || isPerWindow_ || isScattered_ || x + block.count > width_.outputs ||
        interior.inner > 0 || interior.outer < block.count)
      return false;
    const uint8_t* first = nullptr;
    forInputLines(at,
                  [&](int64_t, const uint8_t* line) { first = inputPixel(params_, line, interior.start); });
    const int64_t stride = width_.stride * pixelBytes_;
    if (!first || !tilesFit(first, block.count, stride, tileRows_, lineBytes_, inputEnd_)) return false;
    pointAtRows(first, block.count, block.stride = stride, tileRows_, starts_);
    return true;
  }

  // Copies `bytes` to each of `count` rows. It copies whole vectors where it can, so it may write past the
  // end; what belongs there comes later.
  void copyToRows(uint8_t* to, const uint8_t* from, int64_t step, int64_t bytes, int64_t count,
                  bool areZeros) const {
    constexpr int64_t kShort = 16;
    const int64_t stride = stride_, read = roundUp(bytes, bytes <= 2 * kShort ? kShort : kVectorBytes);
    const bool mayOverread = areZeros || (count - 1) * step + read <= inputEnd_ - from;
    if (!mayOverread || stride - rowBytesOf(params_.weights) < read - bytes) {
      for (int64_t i = 0; i < count; ++i) __builtin_memcpy(to + i * stride, from + i * step, bytes);
    } else if (bytes <= kShort) {
      for (int64_t i = 0; i < count; ++i) __builtin_memcpy(to + i * stride, from + i * step, kShort);
    } else if (bytes <= 2 * kShort) {
      for (int64_t i = 0; i < count; ++i) __builtin_memcpy(to + i * stride, from + i * step, 2 * kShort);
    } else {
      for (int64_t i = 0; i < count; ++i, to += stride, from += step) {
        for (int64_t done = 0; done < bytes; done += kVectorBytes)
          storeInts(to + done, loadInts(from + done));
      }
    }
  }

  void copyTaps(uint8_t* to, const uint8_t* line, int64_t start, int64_t group) const {
    for (int64_t kx = 0; kx < width_.taps; ++kx, start += width_.dilation) {
      const uint8_t* pixel = inputPixel(params_, line, start);
      copyToRows(to + kx * tapBytes_, pixel ? pixel : params_.zeros + group * tapBytes_, 0, tapBytes_, 1,
                 !pixel);
    }
  }

  // Returns the line if its products are all 0, as with the zero point that follows a ReLU.
  const uint8_t* fillZeroLine(int64_t group) {
    if (group == zeroLineGroup_) return skippedLine_;
    zeroLineGroup_ = group;
    copyTaps(zeroLine_, nullptr, 0, group);
    bool addsNothing = params_.input.qparams.scales;
    for (int64_t i = 0; i < tapBytes_; ++i) addsNothing &= zeroLine_[i] == kActivationOffset;
    return skippedLine_ = addsNothing ? zeroLine_ : nullptr;
  }

  // These three make the windows of `count` outputs of one line, from output `x` on.

  void copyWindows(const Line& at, int64_t x, int64_t count, uint8_t* rows) const {
    const Interior interior = interiorOf(x, count);
    forInputLines(at, [&](int64_t index, const uint8_t* line) {
      uint8_t* to = rows + index * lineBytes_;
      for (int64_t kx = 0; !line && kx < width_.taps; ++kx)
        copyToRows(to + kx * tapBytes_, params_.zeros + at.group * tapBytes_, 0, tapBytes_, count, true);
      if (!line) return;
      interior.forBorders(
          [&](int64_t i) { copyTaps(to + i * stride_, line, interior.start + i * width_.stride, at.group); });
      for (int64_t kx = 0; interior.inner < interior.outer && kx < (tapsAdjoin_ ? 1 : width_.taps); ++kx) {
        copyToRows(
            to + interior.inner * stride_ + kx * tapBytes_,
            line + (interior.start + interior.inner * width_.stride + kx * width_.dilation) * pixelBytes_,
            width_.stride * pixelBytes_, tapsAdjoin_ ? lineBytes_ : tapBytes_,
            interior.outer - interior.inner, false);
      }
    });
  }

  // Only the lines with padding in them are copied.
  void pointAtWindows(const Line& at, int64_t x, int64_t count, uint8_t* rows, const uint8_t** starts) const {
    const int64_t stride = width_.stride, lines = lines_, step = stride * pixelBytes_;
    const Interior interior = interiorOf(x, count);
    forInputLines(at, [&](int64_t index, const uint8_t* line) {
      for (int64_t i = 0; !line && i < count; ++i) starts[i * lines + index] = zeroLine_;
      if (!line) return;
      uint8_t* own = rows + index * lineBytes_;
      for (int64_t i = interior.inner, offset = (interior.start + i * stride) * pixelBytes_;
           i < interior.outer; ++i, offset += step)
        starts[i * lines + index] = line + offset;
      interior.forBorders([&](int64_t i) {
        copyTaps(own + i * stride_, line, interior.start + i * stride, at.group);
        starts[i * lines + index] = own + i * stride_;
      });
    });
  }

  void quantizeWindows(const Line& at, int64_t x, int64_t count, uint8_t* rows, RowQParams* qparams) const {
    const int64_t k = params_.weights.k;
    float *scaled = floats_ + 2 * k, *copied = scaled + k;
    const Interior interior = interiorOf(x, count);
    const uint8_t* whole = nullptr;
    if (lines_ == 1 && tapsAdjoin_) forInputLines(at, [&](int64_t, const uint8_t* line) { whole = line; });
    const auto windowOf = [&](int64_t i) {
      const bool isInPlace = whole && i >= interior.inner && i < interior.outer;
      return isInPlace
                 ? reinterpret_cast<const float*>(whole + (interior.start + i * width_.stride) * pixelBytes_)
                 : copied;
    };
    for (int64_t i = 0; i < count; ++i) {
      if (windowOf(i) == copied) copyWindows(at, x + i, 1, reinterpret_cast<uint8_t*>(copied));
      qparams[i] = quantizePerRow(windowOf(i), windowOf(i + 1), scaled, rows + i * stride_, k, scaling_);
    }
  }

  // Repeats the gains of the channels for each tap.
  void spreadGains() {
    const int64_t k = params_.weights.k;
    for (int64_t i = 0; i < k; i += params_.channels)
      __builtin_memcpy(floats_ + i, params_.gains, params_.channels * sizeof(float));
    __builtin_memset(floats_ + k, 0, k * sizeof(float));
    scaling_ = {.gains = floats_, .offsets = floats_ + k};
  }

  const Params& params_;
  const Axis& width_;
  const int64_t blockRows_, tileRows_, pixelBytes_, tapBytes_, stride_, lineBytes_, lines_;
  const bool isPerWindow_, tapsAdjoin_, isIndirect_, isScattered_;
  const uint8_t* inputEnd_;
  Normalization scaling_;
  int64_t zeroLineGroup_ = -1;
  const uint8_t* skippedLine_ = nullptr;
  uint8_t *copies_, *zeroLine_;
  const uint8_t** starts_;
  float* floats_;  // the gains and offsets of a window, and that window scaled and as it is
  RowQParams* qparams_;
  RowRun* runs_;
};

}  // namespace
}  // namespace jitquant::runtime
