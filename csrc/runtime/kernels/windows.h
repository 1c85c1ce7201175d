// Where the windows of a convolution lie in its input, and its outputs in the result.
#pragma once

#include "runtime/kernels/common/strided.h"

namespace jitquant::runtime {
namespace {

inline int64_t tapsOf(const Axis (&axes)[kAxes]) {
  return axes[0].taps * axes[1].taps * axes[2].taps;
}

inline int64_t outputPixelsOf(const ConvParams& params) {
  return params.images * params.axes[0].outputs * params.axes[1].outputs * params.axes[2].outputs;
}

// The inputs that this many neighbouring outputs read, from the first to the last.
inline int64_t spanOf(const Axis& axis, int64_t outputs) {
  return (outputs - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1;
}

inline bool isPadded(const Axis& axis) {
  return axis.origin < 0 || axis.origin + spanOf(axis, axis.outputs) > axis.inputs;
}

inline bool isScattered(const ConvParams& params) {
  for (const Axis& axis : params.axes) {
    if (axis.resultSize != axis.outputs) return true;
  }
  return false;
}

// The input that a position of the padded axis stands for, or -1 for zeros.
inline int64_t sourceOf(const Axis& axis, int64_t position, PaddingMode mode) {
  const int64_t last = axis.inputs - 1;
  if (position >= 0 && position <= last) return position;
  if (mode == PaddingMode::Zeros) return -1;
  if (mode == PaddingMode::Reflect) position = position < 0 ? -position : 2 * last - position;
  if (mode == PaddingMode::Circular) position += position < 0 ? axis.inputs : -axis.inputs;
  return min(last, max(0, position));
}

// The first pixel of the input's line at these positions of the padded axes, or null for a line of zeros.
inline const uint8_t* inputLine(const ConvParams& params, int64_t image, int64_t z, int64_t y) {
  const auto& [depth, height, width] = params.axes;
  z = sourceOf(depth, z, params.paddingMode), y = sourceOf(height, y, params.paddingMode);
  if (z < 0 || y < 0) return nullptr;
  const int64_t pixel = ((image * depth.inputs + z) * height.inputs + y) * width.inputs;
  return static_cast<const uint8_t*>(params.input.data) +
         pixel * params.input.stride * elementBytesOf(params.input.qparams);
}

// The same for the pixel at position `x` of such a line.
inline const uint8_t* inputPixel(const ConvParams& params, const uint8_t* line, int64_t x) {
  x = line ? sourceOf(params.axes[2], x, params.paddingMode) : -1;
  return x < 0 ? nullptr : line + x * params.input.stride * elementBytesOf(params.input.qparams);
}

inline int64_t outputRowOf(const ConvParams& params, int64_t image, int64_t z, int64_t y, int64_t x) {
  const auto within = [](int64_t outer, const Axis& axis, int64_t i) {
    return outer * axis.resultSize + axis.resultOrigin + i * axis.resultStep;
  };
  return within(within(within(image, params.axes[0], z), params.axes[1], y), params.axes[2], x);
}

}  // namespace
}  // namespace jitquant::runtime
