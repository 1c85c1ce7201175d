// Rounds weights to the nearest values that the format allows. That is all that a device does. The quantizer
// starts from the same results and improves on them (quant/weight_rounding.h).
//
// The results are the same on every CPU, if the compiler does not fuse multiplications with additions.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cfloat>
#include <cmath>
#include <vector>

#include "runtime/check.h"
#include "runtime/format.h"

namespace jitquant::runtime {

constexpr int kMaxInt8Weight = 127;

// Of every eight int8 weights, those at these offsets make a quad, and so do those two further. Neither a
// quad's positive values nor its negative ones may add up to more than kMaxQuadSum, so that a CPU without
// VNNI can accumulate their products with any activations in 16 bits.
constexpr std::array<int, 4> kQuad{0, 1, 4, 5};
constexpr int kMaxQuadSum = 128;

// Unlike nearbyint, this is no call on any CPU.
inline float roundToEven(float x) {
  constexpr float kWholeNumbers = 3 << 22;
  return x + kWholeNumbers - kWholeNumbers;
}

inline float roundToBfloat16(float x) {
  return std::bit_cast<float>((std::bit_cast<uint32_t>(x) + 0x8000) & 0xffff0000U);
}

// Refuses NaN and infinity.
inline float maxAbsOfWeights(const float* values, int64_t count) {
  uint32_t largest = 0;
  for (int64_t i = 0; i < count; ++i)
    largest = std::max(largest, std::bit_cast<uint32_t>(std::abs(values[i])));
  check(largest <= std::bit_cast<uint32_t>(FLT_MAX), "a weight is not finite");
  return std::bit_cast<float>(largest);
}

// The larger of the sum of a quad's positive values and that of its negative ones, in magnitude.
template <typename Number>
Number maxSameSignSum(const Number* quad) {
  Number magnitudes = 0, sum = 0;
  for (const int i : kQuad) magnitudes += std::abs(quad[i]), sum += quad[i];
  return (magnitudes + std::abs(sum)) / 2;
}

// Rounding can take a quad over kMaxQuadSum. The value that was rounded up the most then goes down by one.
inline void limitQuadSum(int* quantized, const float* exact) {
  while (maxSameSignSum(quantized) > kMaxQuadSum) {
    const int sign = quantized[0] + quantized[1] + quantized[4] + quantized[5] > 0 ? 1 : -1;
    const auto gain = [&](int i) {
      return quantized[i] * sign > 0
                 ? (static_cast<float>(quantized[i]) - exact[i]) * static_cast<float>(sign)
                 : -FLT_MAX;
    };
    quantized[std::ranges::max(kQuad, {}, gain)] -= sign;
  }
}

// The int8 weights of one output. They are symmetric, and padded with zeros to a multiple of kKAlignment.
struct Int8Row {
  explicit Int8Row(int64_t k) : k(k), exact(roundUp(k, kKAlignment)), quantized(exact.size()) {}

  // With the finest scale that keeps each quad within its limit.
  void roundForGemm(const float* weights) {
    const auto padded = static_cast<int64_t>(exact.size());
    const float unit = maxAbsOfWeights(weights, k) / kMaxInt8Weight + FLT_MIN, perUnit = 1 / unit;
    for (int64_t i = 0; i < k; ++i) exact[i] = weights[i] * perUnit;
    float largestSum = kMaxQuadSum;
    for (int64_t i = 0; i < padded; i += kKAlignment)
      largestSum = std::max({largestSum, maxSameSignSum(&exact[i]), maxSameSignSum(&exact[i + 2])});
    const float shrink = kMaxQuadSum / largestSum;
    for (int64_t i = 0; i < padded; ++i) quantized[i] = static_cast<int>(roundToEven(exact[i] *= shrink));
    for (int64_t i = 0; i < padded; i += kKAlignment) {
      limitQuadSum(&quantized[i], &exact[i]);
      limitQuadSum(&quantized[i + 2], &exact[i + 2]);
    }
    scale = unit / shrink;
  }

  // With all 8 bits.
  void roundForDepthwise(const float* weights) {
    scale = maxAbsOfWeights(weights, k) / kMaxInt8Weight + FLT_MIN;
    for (int64_t i = 0; i < k; ++i)
      quantized[i] = static_cast<int>(roundToEven(exact[i] = weights[i] / scale));
  }

  int64_t k;
  float scale = 1;
  std::vector<float> exact;  // in units of the scale
  std::vector<int> quantized;
};

// One int4 group of each output of a panel. A weight stands for `step * quantized + lowest`. The loops run
// across the outputs, so that they vectorize.
struct Int4Group {
  using PerOutput = std::array<float, kPanelWidth>;

  // Sets `step` and `lowest` from the minimum and maximum. They are not yet bfloat16.
  void spanValues() {
    PerOutput highest = lowest = exact[0];
    for (int64_t i = 1; i < size; ++i) {
      for (int n = 0; n < kPanelWidth; ++n)
        lowest[n] = std::min(lowest[n], exact[i][n]), highest[n] = std::max(highest[n], exact[i][n]);
    }
    for (int n = 0; n < kPanelWidth; ++n) step[n] = (highest[n] - lowest[n]) / 15;
  }

  void round() {
    PerOutput perStep;
    for (int n = 0; n < kPanelWidth; ++n) perStep[n] = 1 / (step[n] + 1e-20F);
    for (int64_t i = 0; i < size; ++i) {
      for (int n = 0; n < kPanelWidth; ++n)
        quantized[i][n] = roundToEven(std::min(15.F, std::max(0.F, (exact[i][n] - lowest[n]) * perStep[n])));
    }
  }

  int64_t size = 0;
  std::array<PerOutput, kInt4GroupSize> exact{}, quantized{};
  PerOutput step{}, lowest{};
};

}  // namespace jitquant::runtime
