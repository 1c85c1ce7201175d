#include "runtime/resampling.h"

#include <algorithm>

namespace jitquant::runtime {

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

AxisTaps AxisTaps::resize(Resampling kind, int64_t inputs, int64_t outputs) {
  check(outputs > 0 && outputs <= 1 << 28, "cannot resize to a size of ", outputs);
  // In float32, as torch picks its pixels.
  const float ratio =
      kind == Resampling::LinearAligned
          ? static_cast<float>(inputs - 1) / static_cast<float>(std::max<int64_t>(outputs - 1, 1))
          : static_cast<float>(inputs) / static_cast<float>(outputs);
  AxisTaps axis(inputs);
  for (int64_t output = 0; output < outputs; ++output, axis.endOutput()) {
    if (kind == Resampling::Adaptive) {
      const int64_t start = output * inputs / outputs, end = ceilDiv((output + 1) * inputs, outputs);
      for (int64_t position = start; position < end; ++position)
        axis.add(position, 1 / static_cast<float>(end - start));
      continue;
    }
    const auto index = static_cast<float>(output);
    const float place =
        kind == Resampling::Linear ? std::max(ratio * (index + 0.5F) - 0.5F, 0.F) : ratio * index;
    const int64_t position = inputs == outputs ? output : std::min(static_cast<int64_t>(place), inputs - 1);
    const bool isOne = kind == Resampling::Nearest || inputs == outputs || position + 1 == inputs;
    const float share = isOne ? 0 : place - static_cast<float>(position);
    axis.add(position, 1 - share);
    if (share > 0) axis.add(position + 1, share);
  }
  return axis;
}

}  // namespace jitquant::runtime
