#include "runtime/operators/taps.h"

#include <algorithm>
#include <cmath>

namespace jitquant::runtime {
namespace {

// Keys' cubic convolution kernel, with the slope `a` at a distance of 1.
float cubicWeight(float distance, float a) {
  const float x = std::abs(distance);
  return x <= 1 ? ((a + 2) * x - (a + 3)) * x * x + 1 : x < 2 ? a * (x - 1) * (x - 2) * (x - 2) : 0;
}

}  // namespace

void AxisTaps::add(int64_t position, float weight) {
  positions_.push_back(position);
  weights_.push_back(weight);
}

AxisTaps AxisTaps::pool(Resampling kind, int64_t inputs, const Window& window, bool roundsUp) {
  const int64_t padding = window.before,
                room = inputs + 2 * padding - window.span() + (roundsUp ? window.stride - 1 : 0);
  check(2 * padding <= window.span(), "a pool's padding can be at most half of its window");
  check(room >= 0, "the input is too small: it has a size of ", inputs, ", and the pool's window one of ",
        window.span());
  int64_t outputs = room / window.stride + 1;
  if (roundsUp && (outputs - 1) * window.stride >= inputs + padding) --outputs;

  AxisTaps axis(inputs);
  for (int64_t output = 0; output < outputs; ++output, axis.endOutput()) {
    const int64_t start = output * window.stride - padding;
    const int64_t count = kind == Resampling::AverageInside
                              ? std::min(start + window.size, inputs) - std::max<int64_t>(start, 0)
                              : std::min(window.size, inputs + padding - start);
    for (int64_t position = start; position < start + window.span(); position += window.dilation) {
      if (position >= 0 && position < inputs) axis.add(position, 1 / static_cast<float>(count));
    }
  }
  return axis;
}

void AxisTaps::addCubic(float position) {
  const int64_t left = std::min(static_cast<int64_t>(std::floor(position)), inputs_ - 1);
  const float fraction = std::min(1.F, position - static_cast<float>(left));
  for (int64_t i = -1; i <= 2; ++i)
    add(std::clamp<int64_t>(left + i, 0, inputs_ - 1), cubicWeight(static_cast<float>(i) - fraction, -0.75F));
}

// When it shrinks, the filter is stretched by the ratio. The part of it that lies inside adds up to 1.
void AxisTaps::addAntialiased(bool isCubic, float centre, float ratio) {
  const float stretch = std::max(ratio, 1.F), reach = (isCubic ? 2 : 1) * stretch;
  const size_t first = weights_.size();
  float total = 0;
  for (int64_t position = std::max<int64_t>(0, static_cast<int64_t>(centre - reach + 0.5F));
       position < std::min(inputs_, static_cast<int64_t>(centre + reach + 0.5F)); ++position) {
    const float distance = (static_cast<float>(position) + 0.5F - centre) / stretch;
    add(position, isCubic ? cubicWeight(distance, -0.5F) : std::max(0.F, 1 - std::abs(distance)));
    total += weights_.back();
  }
  for (size_t i = first; total != 0 && i < weights_.size(); ++i) weights_[i] /= total;
}

AxisTaps AxisTaps::resize(Resampling kind, int64_t inputs, int64_t outputs, double factor) {
  using enum Resampling;
  check(outputs > 0 && outputs <= 1 << 28, "cannot resize to a size of ", outputs);
  // In float32, as torch picks its pixels.
  const bool isAligned = kind == LinearAligned || kind == CubicAligned;
  const float ratio =
      isAligned    ? static_cast<float>(inputs - 1) / static_cast<float>(std::max<int64_t>(outputs - 1, 1))
      : factor > 0 ? static_cast<float>(1 / factor)
                   : static_cast<float>(inputs) / static_cast<float>(outputs);
  AxisTaps axis(inputs);
  for (int64_t output = 0; output < outputs; ++output, axis.endOutput()) {
    const float corner = ratio * static_cast<float>(output),
                centre = ratio * (static_cast<float>(output) + 0.5F);
    const auto pixelAt = [&](float position) { return std::min(static_cast<int64_t>(position), inputs - 1); };
    if (kind == Adaptive) {
      const int64_t start = output * inputs / outputs, end = ceilDiv((output + 1) * inputs, outputs);
      for (int64_t position = start; position < end; ++position)
        axis.add(position, 1 / static_cast<float>(end - start));
    } else if (kind == Nearest || kind == NearestExact) {
      axis.add(pixelAt(kind == Nearest ? corner : centre), 1);
    } else if (kind == Cubic || kind == CubicAligned) {
      axis.addCubic(isAligned ? corner : centre - 0.5F);
    } else if (inputs == outputs) {
      axis.add(output, 1);
    } else if (kind == LinearAntialiased || kind == CubicAntialiased) {
      axis.addAntialiased(kind == CubicAntialiased, centre, ratio);
    } else {
      const float position = isAligned ? corner : std::max(centre - 0.5F, 0.F);
      const int64_t left = pixelAt(position);
      const float share = left + 1 == inputs ? 0 : position - static_cast<float>(left);
      axis.add(left, 1 - share);
      if (share > 0) axis.add(left + 1, share);
    }
  }
  return axis;
}

}  // namespace jitquant::runtime
