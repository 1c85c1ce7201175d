#include "quant/weight_rounding.h"

#include <ranges>

namespace jitquant {
namespace {

using runtime::Int4Group;
using runtime::Int8Row;
using runtime::kPanelWidth;

// Neighbouring pixels are much alike, so errors that cancel over the taps of a channel do far less harm.
// Rounds those taps the other way that lose the least by it, if the row then still `fits` there.
template <typename Fits>
void cancelErrorsOverTaps(Int8Row& row, int64_t first, int64_t taps, int64_t stride, const Fits& fits) {
  int* quantized = row.quantized.data();
  const auto errorAt = [&](int64_t i) { return static_cast<float>(quantized[i]) - row.exact[i]; };
  float total = 0;
  for (int64_t tap = 0; tap < taps; ++tap) total += errorAt(first + tap * stride);
  const int sign = total > 0 ? 1 : -1;
  for (total = std::abs(total); total > 0.5F; total -= 1) {
    int64_t best = -1;
    float largest = 0;
    for (int64_t i = first; i < first + taps * stride; i += stride) {
      const float error = errorAt(i) * static_cast<float>(sign);
      if (error <= largest) continue;
      quantized[i] -= sign;
      if (std::abs(quantized[i]) <= runtime::kMaxInt8Weight && fits(i)) best = i, largest = error;
      quantized[i] += sign;
    }
    if (best < 0) return;
    quantized[best] -= sign;
  }
}

// Rounds one weight again, as near to `wanted` as the row `fits`. Returns its error.
template <typename Fits>
float roundToward(float wanted, Int8Row& row, int64_t i, const Fits& fits) {
  if (row.exact[i] == 0) return 0;  // an output must not come to depend on an input that it ignored
  constexpr float kLimit = runtime::kMaxInt8Weight;
  int& quantized = row.quantized[i];
  const int before = quantized;
  quantized = static_cast<int>(runtime::roundToEven(std::clamp(wanted, -kLimit, kLimit)));
  while (quantized != before && !fits(i)) quantized += quantized < before ? 1 : -1;
  return row.exact[i] - static_cast<float>(quantized);
}

// Rounds a row again, tap by tap. Each weight aims at its exact value plus its shares of the errors so far.
template <typename Fits>
void feedErrorsForward(Int8Row& row, const ErrorFeedback& feedback, const Fits& fits) {
  const int64_t channels = feedback.channels, width = feedback.blockWidth;
  // For each axis and tap, the errors up to there along that axis and the ones before it. A share falls by a
  // constant factor with each tap, so the sum at one tap follows from that at the last.
  std::vector<float> carried(feedback.axes.size() * row.k), fromTaps(channels), errors(channels);
  for (int64_t start = 0; start < row.k; start += channels) {
    std::ranges::fill(fromTaps, 0);
    std::ranges::fill(errors, 0);
    float* own = carried.data() + start;
    for (int64_t stride = channels; const auto [taps, correlation] : feedback.axes | std::views::reverse) {
      const bool hasEarlier = start / stride % taps > 0;
      for (int64_t c = 0; c < channels; ++c) {
        if (hasEarlier) fromTaps[c] += correlation * own[c - stride];
        own[c] = fromTaps[c];
      }
      stride *= taps, own += row.k;
    }
    for (int64_t c = 0; c < channels; ++c) {
      const int64_t i = start + c, first = c / width * width, last = std::min(first + width, channels);
      const float error = roundToward(row.exact[i] + fromTaps[c] + errors[c], row, i, fits);
      const float* shares = feedback.shares.data() + c * width - first;
      for (int64_t later = c; later < last; ++later) errors[later] += error * shares[later];
    }
    for (size_t axis = 0; axis < feedback.axes.size(); ++axis) {
      for (int64_t c = 0; c < channels; ++c) carried[axis * row.k + start + c] += errors[c];
    }
  }
}

template <typename Fits>
void compensateErrors(Int8Row& row, int64_t taps, const ErrorFeedback* feedback, const Fits& fits) {
  if (feedback) return feedErrorsForward(row, *feedback, fits);
  for (int64_t channel = 0; taps > 1 && channel < row.k / taps; ++channel)
    cancelErrorsOverTaps(row, channel, taps, row.k / taps, fits);
}

// The least-squares line through the exact values, over their quantized ones.
void refitInt4(Int4Group& group) {
  Int4Group::PerOutput q{}, qq{}, x{}, qx{};
  for (int64_t i = 0; i < group.size; ++i) {
    for (int n = 0; n < kPanelWidth; ++n) {
      const float quantized = group.quantized[i][n], exact = group.exact[i][n];
      q[n] += quantized, qq[n] += quantized * quantized, x[n] += exact, qx[n] += quantized * exact;
    }
  }
  const auto count = static_cast<float>(group.size);
  for (int n = 0; n < kPanelWidth; ++n) {
    group.step[n] = runtime::roundToBfloat16(std::max(0.F, count * qx[n] - q[n] * x[n]) /
                                             std::max(1.F, count * qq[n] - q[n] * q[n]));
    group.lowest[n] = runtime::roundToBfloat16((x[n] - group.step[n] * q[n]) / count);
  }
}

void roundInt4ByLeastSquares(Int4Group& group) {
  constexpr int kRefits = 3;
  group.spanValues();
  group.round();
  for (int i = 0; i < kRefits; ++i) {
    refitInt4(group);
    group.round();
  }
}

}  // namespace

void roundMatrix(const float* weights, int64_t n, int64_t k, int64_t taps, runtime::WeightType type,
                 const runtime::PackedMatrix& packed, const ErrorFeedback* feedback) {
  if (type == runtime::WeightType::Int4)
    return runtime::layOutInt4(weights, n, k, packed, roundInt4ByLeastSquares);
  runtime::layOutInt8(weights, n, k, packed, [&](Int8Row& row, const float* own) {
    row.roundForGemm(own);
    const auto quadFits = [&](int64_t i) {
      return runtime::maxSameSignSum(&row.quantized[i & ~5]) <=
             runtime::kMaxQuadSum;  // its quad starts there
    };
    compensateErrors(row, taps, feedback, quadFits);
  });
}

void roundWeightOnly(const float* weights, int64_t n, int64_t k, int64_t taps,
                     const runtime::PackedMatrix& packed, const ErrorFeedback* feedback) {
  runtime::layOutInt8(weights, n, k, packed, [&](Int8Row& row, const float* own) {
    row.roundForDepthwise(own);
    compensateErrors(row, taps, feedback, [](int64_t) { return true; });
  });
}

void roundDepthwise(const float* weights, int64_t channels, int64_t taps,
                    const runtime::PackedMatrix& packed) {
  runtime::layOutDepthwise(weights, channels, taps, packed, [&](Int8Row& row, const float* own) {
    row.roundForDepthwise(own);
    cancelErrorsOverTaps(row, 0, taps, 1, [](int64_t) { return true; });
  });
}

}  // namespace jitquant
