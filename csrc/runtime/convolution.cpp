#include "runtime/convolution.h"

#include <algorithm>

#include "runtime/packing.h"

namespace jitquant::runtime {
namespace {

Extents remaindersOf(const Geometry& geometry, int64_t phase) {
  const int64_t height = geometry.windows[1].stride, width = geometry.windows[2].stride;
  return {phase / width / height, phase / width % height, phase % width};
}

// The first tap of a transposed window that reaches this remainder; past the window's end if none does.
int64_t firstTap(const Window& window, int64_t remainder) {
  for (int64_t tap = 0; tap < window.tapStep(); ++tap) {
    if (tap * window.dilation % window.stride == remainder) return tap;
  }
  return window.size;
}

// For each tap of a matrix, its place in torch's window, or -1. A phase has its taps in reverse.
std::vector<int64_t> placesOfTaps(const Geometry& geometry, int64_t phase) {
  std::vector<int64_t> places{0};
  for (int64_t axis = 0; axis < kAxes; ++axis) {
    const Window& window = geometry.windows[axis];
    const int64_t taps = geometry.tapsOf(window),
                  first = firstTap(window, remaindersOf(geometry, phase)[axis]);
    std::vector<int64_t> inner;
    for (const int64_t outer : places) {
      for (int64_t i = 0; i < taps; ++i) {
        const int64_t tap = geometry.transposed ? first + (taps - 1 - i) * window.tapStep() : i;
        inner.push_back(outer < 0 || tap >= window.size ? -1 : outer * window.size + tap);
      }
    }
    places = std::move(inner);
  }
  return places;
}

Axis axisOf(const Geometry& geometry, const Window& window, int64_t inputs, int64_t outputs,
            int64_t remainder) {
  if (!geometry.transposed)
    return {inputs, outputs, window.size, window.stride, window.dilation, -window.before, outputs};
  const int64_t stride = window.stride, taps = geometry.tapsOf(window),
                dilation = window.dilation * window.tapStep() / stride;
  const int64_t first = ((remainder - window.before) % stride + stride) % stride;
  const int64_t last = (first + window.before - firstTap(window, remainder) * window.dilation) / stride;
  return {inputs,   ceilDiv(outputs - first, stride), taps,    1,
          dilation, last - (taps - 1) * dilation,     outputs, stride,
          first};
}

}  // namespace

Extents outputExtents(const Geometry& geometry, const Extents& input) {
  Extents output;
  for (int64_t axis = 0; axis < kAxes; ++axis) {
    const Window& window = geometry.windows[axis];
    const int64_t padding = window.before + window.after;
    check(input[axis] > 0, "a convolution's input can be empty only in its batch dimension");
    if (geometry.transposed) {
      output[axis] = (input[axis] - 1) * window.stride + window.span() - padding;
      check(output[axis] > 0,
            "the input is too small: the transposed convolution's result would have a size of ",
            output[axis]);
    } else {
      check(input[axis] + padding >= window.span(), "the input is too small: padded, it has a size of ",
            input[axis] + padding, ", and the convolution's kernel one of ", window.span());
      output[axis] = (input[axis] + padding - window.span()) / window.stride + 1;
    }
  }
  return output;
}

void arrangeWeight(const Geometry& geometry, const float* weight, float* matrices) {
  const int64_t inputs = geometry.inputChannels / geometry.groups,
                outputs = geometry.outputChannels / geometry.groups;
  const int64_t window = geometry.windows[0].size * geometry.windows[1].size * geometry.windows[2].size;
  const int64_t merged = geometry.groups / geometry.matrices(), depth = geometry.gemmK();
  const int64_t inputStride = geometry.transposed ? outputs * window : window;
  std::fill_n(matrices, geometry.phases() * geometry.outputChannels * depth, 0.F);
  for (int64_t phase = 0; phase < geometry.phases(); ++phase) {
    const std::vector<int64_t> places = placesOfTaps(geometry, phase);
    for (int64_t channel = 0; channel < geometry.outputChannels; ++channel, matrices += depth) {
      const int64_t group = channel / outputs;
      const float* own =
          weight +
          (geometry.transposed ? group * inputs * outputs + channel % outputs : channel * inputs) * window;
      for (int64_t tap = 0; tap < std::ssize(places); ++tap) {
        for (int64_t input = 0; places[tap] >= 0 && input < inputs; ++input)
          matrices[(tap * merged + group % merged) * inputs + input] = own[input * inputStride + places[tap]];
      }
    }
  }
}

void convolve(const Convolution& convolution, const Kernels& kernels, const Threads& threads) {
  const auto& [geometry, input, images, extents, packed, channels, epilogue, bits, gains] = convolution;
  const Extents outputs = outputExtents(geometry, extents);
  std::vector<uint8_t> padding(geometry.inputChannels * (input.grid.scales ? 1 : sizeof(float)) +
                               kSlackBytes);
  for (int64_t c = 0; input.grid.scales && c < geometry.inputChannels; ++c)
    padding[c] = static_cast<uint8_t>(std::min(255.F, std::max(0.F, input.grid.zeroPoints[c])));

  const int64_t phases = geometry.phases();
  ConvJob job{input,
              images,
              geometry.matrices(),
              {},
              padding.data(),
              {packed, bits, geometry.gemmN(), geometry.gemmK(), channels, phases * geometry.outputChannels},
              epilogue,
              gains};
  for (int64_t phase = 0; phase < phases; ++phase) {
    for (int64_t axis = 0; axis < kAxes; ++axis)
      job.axes[axis] = axisOf(geometry, geometry.windows[axis], extents[axis], outputs[axis],
                              remaindersOf(geometry, phase)[axis]);
    if (geometry.isDepthwise()) return kernels.depthwise(job, threads);
    kernels.conv(job, threads);
    job.weights.packed += job.groups * packedBytes(job.weights.outputs, job.weights.depth, WeightType(bits));
    job.weights.channels += geometry.outputChannels;
  }
}

}  // namespace jitquant::runtime
