// A convolution is a product with the windows of its input. Their lines are read where they lie if they can
// be, and else gathered one block at a time. Neither the padded input nor all of its windows ever exist.
#pragma once

#include "runtime/kernels/product.h"

namespace jitquant::runtime {
namespace {

inline int64_t tapsOf(const Axis (&axes)[kAxes]) {
  return axes[0].taps * axes[1].taps * axes[2].taps;
}

inline bool isInside(const Axis& axis, int64_t position) {
  return position >= 0 && position < axis.inputs;
}

class WindowRows {
 public:
  WindowRows(const ConvJob& job, int64_t rows)
      : job_(job),
        isFloat_(!job.input.grid.scales),
        pixelBytes_(job.input.stride * (isFloat_ ? 4 : 1)),
        tapBytes_(pixelBytes_ / job.groups),
        stride_(rowStrideOf(job.weights)),
        lineBytes_(job.axes[2].taps * tapBytes_),
        roundsWindows_(isFloat_ && job.weights.bits == 8),
        tapsAdjoin_(job.axes[2].taps == 1 || (job.groups == 1 && job.axes[2].dilation == 1)),
        segments_(job.axes[0].taps * job.axes[1].taps),
        input_(static_cast<const uint8_t*>(job.input.data)),
        inputEnd_(input_ +
                  job.images * job.axes[0].inputs * job.axes[1].inputs * job.axes[2].inputs * pixelBytes_),
        rows_(rows * stride_ + kSlackBytes),
        starts_(rows * segments_),
        floats_(roundsWindows_ ? 4 * job.weights.depth + kSlackBytes : 0),
        ranges_(roundsWindows_ ? rows : 0),
        places_(rows) {
    constexpr int64_t kLeastSegmentBytes = 32;
    for (const Axis& axis : job.axes) isScattered_ |= axis.places != axis.outputs;
    readsInPlace_ = tapsAdjoin_ && !roundsWindows_ && (isFloat_ || lineBytes_ % kKAlignment == 0) &&
                    (segments_ == 1 || lineBytes_ >= kLeastSegmentBytes);
    if (!roundsWindows_ || !job.gains) return;
    float* gains = floats_.get();
    for (int64_t i = 0; i < job.weights.depth; i += job.input.stride)
      __builtin_memcpy(gains + i, job.gains, job.input.stride * sizeof(float));
    __builtin_memset(gains + job.weights.depth, 0, job.weights.depth * sizeof(float));
    scaling_ = {.gains = gains, .offsets = gains + job.weights.depth};
  }

  RowBlock make(int64_t group, int64_t first, int64_t count) {
    const auto& [depth, height, width] = job_.axes;
    const int64_t line = first / width.outputs;
    Line at{line / height.outputs / depth.outputs, line / height.outputs % depth.outputs,
            line % height.outputs, group};
    for (int64_t row = 0, x = first % width.outputs, run; row < count; row += run, x = 0) {
      run = least(count - row, width.outputs - x);
      if (isScattered_) notePlaces(at, x, run, places_.get() + row);
      uint8_t* own = rows_.get() + row * stride_;
      if (readsInPlace_) {
        point(at, x, run, own, starts_.get() + row * segments_);
      } else {
        for (int64_t i = 0; i < run; ++i) starts_.get()[row + i] = own + i * stride_;
        roundsWindows_ ? round(at, x, run, own, ranges_.get() + row) : gather(at, x, run, own);
      }
      if (++at.y < height.outputs) continue;
      at.y = 0;
      if (++at.z == depth.outputs) at = {at.image + 1, 0, 0, group};
    }
    return {starts_.get(), readsInPlace_ ? segments_ : 1,          roundsWindows_ ? ranges_.get() : nullptr,
            nullptr,       isScattered_ ? places_.get() : nullptr, first,
            count};
  }

 private:
  struct Line {
    int64_t image, z, y, group;
  };

  void notePlaces(const Line& at, int64_t x, int64_t count, int64_t* places) const {
    const auto place = [](int64_t outer, const Axis& axis, int64_t i) {
      return outer * axis.places + axis.placeOrigin + i * axis.placeStep;
    };
    const int64_t line = place(place(at.image, job_.axes[0], at.z), job_.axes[1], at.y);
    for (int64_t i = 0; i < count; ++i) places[i] = place(line, job_.axes[2], x + i);
  }

  // Copies whole vectors where it can, so it may write past the end; what belongs there comes later.
  void copyRuns(uint8_t* to, const uint8_t* from, int64_t step, int64_t bytes, int64_t count,
                bool isPadding) const {
    constexpr int64_t kShort = 16;
    const int64_t stride = stride_, read = roundUp(bytes, bytes <= 2 * kShort ? kShort : kVectorBytes);
    const bool mayOverread = isPadding || (count - 1) * step + read <= inputEnd_ - from;
    if (!mayOverread || stride - rowBytesOf(job_.weights) < read - bytes) {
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

  // Of `count` outputs of a line, whose first window starts at `start`, those from `inner` up to `outer` have
  // theirs wholly inside the line.
  struct Run {
    int64_t start, count, inner, outer;

    template <typename Body>
    void forEnds(Body body) const {
      for (int64_t i = inner > 0 ? 0 : outer; i < count; i = i + 1 == inner ? outer : i + 1) body(i);
    }
  };

  Run runOf(int64_t x, int64_t count) const {
    const Axis& width = job_.axes[2];
    const int64_t start = width.origin + x * width.stride, reach = (width.taps - 1) * width.dilation;
    const int64_t inner = least(count, ceilDiv(most(0, -start), width.stride));
    return {start, count, inner,
            most(inner, least(count, ceilDiv(most(0, width.inputs - start - reach), width.stride)))};
  }

  // Calls `body(index, start)` on the lines of the input that the windows cross. One of padding has no start.
  template <typename Body>
  void forLines(const Line& at, Body body) const {
    const auto& [depth, height, width] = job_.axes;
    for (int64_t kz = 0, index = 0; kz < depth.taps; ++kz) {
      for (int64_t ky = 0; ky < height.taps; ++ky, ++index) {
        const int64_t z = depth.origin + at.z * depth.stride + kz * depth.dilation,
                      y = height.origin + at.y * height.stride + ky * height.dilation;
        const int64_t pixel = ((at.image * depth.inputs + z) * height.inputs + y) * width.inputs;
        body(index, isInside(depth, z) && isInside(height, y)
                        ? input_ + pixel * pixelBytes_ + at.group * tapBytes_
                        : nullptr);
      }
    }
  }

  void copyTaps(uint8_t* to, const uint8_t* line, int64_t start, int64_t group) const {
    const Axis& width = job_.axes[2];
    for (int64_t kx = 0; kx < width.taps; ++kx, start += width.dilation) {
      const bool isPadding = !line || !isInside(width, start);
      copyRuns(to + kx * tapBytes_, isPadding ? job_.padding + group * tapBytes_ : line + start * pixelBytes_,
               0, tapBytes_, 1, isPadding);
    }
  }

  // These three make the windows of `count` outputs of one line, from output `x` on.

  void gather(const Line& at, int64_t x, int64_t count, uint8_t* rows) const {
    const Axis& width = job_.axes[2];
    const Run run = runOf(x, count);
    forLines(at, [&](int64_t index, const uint8_t* line) {
      uint8_t* to = rows + index * lineBytes_;
      for (int64_t kx = 0; !line && kx < width.taps; ++kx)
        copyRuns(to + kx * tapBytes_, job_.padding + at.group * tapBytes_, 0, tapBytes_, count, true);
      if (!line) return;
      run.forEnds(
          [&](int64_t i) { copyTaps(to + i * stride_, line, run.start + i * width.stride, at.group); });
      for (int64_t kx = 0; run.inner < run.outer && kx < (tapsAdjoin_ ? 1 : width.taps); ++kx) {
        copyRuns(to + run.inner * stride_ + kx * tapBytes_,
                 line + (run.start + run.inner * width.stride + kx * width.dilation) * pixelBytes_,
                 width.stride * pixelBytes_, tapsAdjoin_ ? lineBytes_ : tapBytes_, run.outer - run.inner,
                 false);
      }
    });
  }

  // Only the lines with padding in them are copied.
  void point(const Line& at, int64_t x, int64_t count, uint8_t* rows, const uint8_t** starts) const {
    const int64_t stride = job_.axes[2].stride, segments = segments_, step = stride * pixelBytes_;
    const Run run = runOf(x, count);
    forLines(at, [&](int64_t index, const uint8_t* line) {
      uint8_t* own = rows + index * lineBytes_;
      if (!line) {
        copyTaps(own, nullptr, 0, at.group);
        for (int64_t i = 0; i < count; ++i) starts[i * segments + index] = own;
        return;
      }
      for (int64_t i = run.inner, offset = (run.start + i * stride) * pixelBytes_; i < run.outer;
           ++i, offset += step)
        starts[i * segments + index] = line + offset;
      run.forEnds([&](int64_t i) {
        copyTaps(own + i * stride_, line, run.start + i * stride, at.group);
        starts[i * segments + index] = own + i * stride_;
      });
    });
  }

  void round(const Line& at, int64_t x, int64_t count, uint8_t* rows, RowRange* ranges) const {
    const int64_t depth = job_.weights.depth, stride = job_.axes[2].stride;
    float *scaled = floats_.get() + 2 * depth, *gathered = scaled + depth;
    const Run run = runOf(x, count);
    const uint8_t* whole = nullptr;
    if (segments_ == 1 && tapsAdjoin_) forLines(at, [&](int64_t, const uint8_t* line) { whole = line; });
    for (int64_t i = 0; i < count; ++i) {
      const auto windowOf = [&](int64_t j) {
        const bool isInPlace = whole && j >= run.inner && j < run.outer;
        return isInPlace ? reinterpret_cast<const float*>(whole + (run.start + j * stride) * pixelBytes_)
                         : gathered;
      };
      if (windowOf(i) == gathered) gather(at, x + i, 1, reinterpret_cast<uint8_t*>(gathered));
      ranges[i] =
          normalizeAndRound(windowOf(i), windowOf(i + 1), scaled, rows + i * stride_, depth, scaling_);
    }
  }

  const ConvJob& job_;
  const bool isFloat_;
  const int64_t pixelBytes_, tapBytes_, stride_, lineBytes_;
  const bool roundsWindows_, tapsAdjoin_;
  const int64_t segments_;
  bool isScattered_ = false, readsInPlace_;
  const uint8_t *input_, *inputEnd_;
  Normalization scaling_;
  Scratch<uint8_t> rows_;
  Scratch<const uint8_t*> starts_;
  Scratch<float> floats_;  // the gains and offsets of a window, and that window scaled and as it is
  Scratch<RowRange> ranges_;
  Scratch<int64_t> places_;
};

inline void conv(const ConvJob& job, const Threads& threads) {
  const int64_t rows = job.images * job.axes[0].outputs * job.axes[1].outputs * job.axes[2].outputs;
  // The pixels of a pointwise convolution make one long line.
  ConvJob lined = job;
  const auto isPointwise = [](const Axis& axis) {
    return axis.taps == 1 && axis.stride == 1 && axis.origin == 0 && axis.inputs == axis.outputs &&
           axis.places == axis.outputs;
  };
  if (isPointwise(job.axes[0]) && isPointwise(job.axes[1]) && isPointwise(job.axes[2])) {
    lined.images = 1, lined.axes[0] = lined.axes[1] = {};
    lined.axes[2] = {.inputs = rows, .outputs = rows, .places = rows};
  }
  multiply<WindowRows>(lined, rows, job.groups, false, threads);
}

}  // namespace
}  // namespace jitquant::runtime
