// A convolution is a product with the windows of its input. They are gathered one block at a time, so
// neither the padded input nor all of its windows ever exist.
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
        stride_(levelStrideOf(job.weights)),
        input_(static_cast<const uint8_t*>(job.input.data)),
        inputEnd_(input_ +
                  job.images * job.axes[0].inputs * job.axes[1].inputs * job.axes[2].inputs * pixelBytes_),
        levels_(rows * stride_ + kSlackBytes),
        window_(isFloat_ ? job.weights.depth + kSlackBytes : 0),
        ranges_(isFloat_ ? rows : 0),
        places_(rows) {
    for (const Axis& axis : job.axes) {
      isScattered_ |= axis.places != axis.outputs;
      isPointwise_ &= axis.taps == 1 && axis.stride == 1 && axis.origin == 0 && axis.inputs == axis.outputs;
    }
  }

  RowBlock make(int64_t group, int64_t first, int64_t count) {
    RowBlock block{levels_.get(),
                   stride_,
                   isFloat_ ? ranges_.get() : nullptr,
                   nullptr,
                   isScattered_ ? places_.get() : nullptr,
                   first,
                   count};
    if (isPointwise_ && !isFloat_ && !isScattered_ && tapBytes_ % kDepthStep == 0) {
      block.levels = input_ + first * pixelBytes_ + group * tapBytes_;
      block.stride = pixelBytes_;
      return block;
    }
    const auto& [depth, height, width] = job_.axes;
    for (int64_t row = 0, run; row < count; row += run) {
      const int64_t line = (first + row) / width.outputs, x = (first + row) % width.outputs;
      const Line at{line / height.outputs / depth.outputs, line / height.outputs % depth.outputs,
                    line % height.outputs, group};
      run = least(count - row, width.outputs - x);
      if (isScattered_) notePlaces(at, x, run, places_.get() + row);
      if (!isFloat_) gather(at, x, run, levels_.get() + row * stride_);
      for (int64_t i = 0; isFloat_ && i < run; ++i) {
        gather(at, x + i, 1, reinterpret_cast<uint8_t*>(window_.get()));
        ranges_.get()[row + i] =
            roundRow(window_.get(), levels_.get() + (row + i) * stride_, job_.weights.depth);
      }
    }
    return block;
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
    const int64_t stride = stride_, read = bytes <= kShort ? kShort : roundUp(bytes, kVectorBytes);
    const bool mayOverread = isPadding || (count - 1) * step + read <= inputEnd_ - from;
    if (!mayOverread || stride - job_.weights.depth < read - bytes) {
      for (int64_t i = 0; i < count; ++i) __builtin_memcpy(to + i * stride, from + i * step, bytes);
    } else if (bytes <= kShort) {
      for (int64_t i = 0; i < count; ++i) __builtin_memcpy(to + i * stride, from + i * step, kShort);
    } else {
      for (int64_t i = 0; i < count; ++i, to += stride, from += step) {
        for (int64_t done = 0; done < bytes; done += kVectorBytes)
          storeInts(to + done, loadInts(from + done));
      }
    }
  }

  // The windows of `count` outputs of one line, from output `x` on.
  void gather(const Line& at, int64_t x, int64_t count, uint8_t* to) const {
    const auto& [depth, height, width] = job_.axes;
    const uint8_t* padding = job_.padding + at.group * tapBytes_;
    const int64_t start = width.origin + x * width.stride, reach = (width.taps - 1) * width.dilation,
                  step = width.stride * pixelBytes_;
    // The windows from `inner` up to `outer` lie wholly inside the line.
    const int64_t inner = least(count, partsOf(most(0, -start), width.stride));
    const int64_t outer =
        most(inner, least(count, partsOf(most(0, width.inputs - start - reach), width.stride)));
    const bool tapsAdjoin = job_.groups == 1 && width.dilation == 1;

    for (int64_t kz = 0; kz < depth.taps; ++kz) {
      for (int64_t ky = 0; ky < height.taps; ++ky, to += width.taps * tapBytes_) {
        const int64_t z = depth.origin + at.z * depth.stride + kz * depth.dilation,
                      y = height.origin + at.y * height.stride + ky * height.dilation;
        if (!isInside(depth, z) || !isInside(height, y)) {
          for (int64_t kx = 0; kx < width.taps; ++kx)
            copyRuns(to + kx * tapBytes_, padding, 0, tapBytes_, count, true);
          continue;
        }
        const uint8_t* line =
            input_ + ((at.image * depth.inputs + z) * height.inputs + y) * width.inputs * pixelBytes_ +
            at.group * tapBytes_;
        for (int64_t i = inner > 0 ? 0 : outer; i < count; i = i + 1 == inner ? outer : i + 1) {
          for (int64_t kx = 0; kx < width.taps; ++kx) {
            const int64_t position = start + i * width.stride + kx * width.dilation;
            const bool isPadding = !isInside(width, position);
            copyRuns(to + i * stride_ + kx * tapBytes_, isPadding ? padding : line + position * pixelBytes_,
                     0, tapBytes_, 1, isPadding);
          }
        }
        for (int64_t kx = 0; inner < outer && kx < (tapsAdjoin ? 1 : width.taps); ++kx) {
          copyRuns(to + inner * stride_ + kx * tapBytes_,
                   line + (start + inner * width.stride + kx * width.dilation) * pixelBytes_, step,
                   tapsAdjoin ? width.taps * tapBytes_ : tapBytes_, outer - inner, false);
        }
      }
    }
  }

  const ConvJob& job_;
  const bool isFloat_;
  bool isScattered_ = false, isPointwise_ = true;
  const int64_t pixelBytes_, tapBytes_, stride_;
  const uint8_t *input_, *inputEnd_;
  Scratch<uint8_t> levels_;
  Scratch<float> window_;
  Scratch<RowRange> ranges_;
  Scratch<int64_t> places_;
};

inline void conv(const ConvJob& job, const Threads& threads) {
  const int64_t rows = job.images * job.axes[0].outputs * job.axes[1].outputs * job.axes[2].outputs;
  multiply<WindowRows>(job, rows, job.groups, false, threads);
}

}  // namespace
}  // namespace jitquant::runtime
