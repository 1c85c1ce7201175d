#include "quant/weight_rounding.h"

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
                 const runtime::PackedMatrix& packed) {
  if (type == runtime::WeightType::Int4)
    return runtime::layOutInt4(weights, n, k, packed, roundInt4ByLeastSquares);
  runtime::layOutInt8(weights, n, k, packed, [&](Int8Row& row, const float* own) {
    row.roundForGemm(own);
    const auto quadFits = [&](int64_t i) {
      return runtime::maxSameSignSum(&row.quantized[i & ~5]) <=
             runtime::kMaxQuadSum;  // its quad starts there
    };
    for (int64_t channel = 0; taps > 1 && channel < k / taps; ++channel)
      cancelErrorsOverTaps(row, channel, taps, k / taps, quadFits);
  });
}

void roundWeightOnly(const float* weights, int64_t n, int64_t k, int64_t taps,
                     const runtime::PackedMatrix& packed) {
  runtime::layOutInt8(weights, n, k, packed, [&](Int8Row& row, const float* own) {
    row.roundForDepthwise(own);
    for (int64_t channel = 0; taps > 1 && channel < k / taps; ++channel)
      cancelErrorsOverTaps(row, channel, taps, k / taps, [](int64_t) { return true; });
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
