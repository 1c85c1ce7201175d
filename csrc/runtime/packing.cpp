#include "runtime/packing.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

namespace jitquant::runtime {
namespace {

constexpr int kLargestLevel = 127, kLargestQuad = 128;
constexpr std::array<int, 4> kQuad{0, 1, 4, 5};

// Unlike nearbyint, this is no call on any CPU.
float toWhole(float x) {
  constexpr float kWholeNumbers = 3 << 22;
  return x + kWholeNumbers - kWholeNumbers;
}

float largestMagnitude(const float* values, int64_t count) {
  uint32_t largest = 0;
  for (int64_t i = 0; i < count; ++i)
    largest = std::max(largest, std::bit_cast<uint32_t>(std::abs(values[i])));
  check(largest <= std::bit_cast<uint32_t>(FLT_MAX), "a weight is not finite");
  return std::bit_cast<float>(largest);
}

// Twice the larger of the sum of a quad's positive values and that of its negative ones.
template <typename Number>
Number twiceTheLoad(const Number* quad) {
  Number sizes = 0, sum = 0;
  for (const int i : kQuad) sizes += std::abs(quad[i]), sum += quad[i];
  return sizes + std::abs(sum);
}

// Rounding can overload a quad. The level that gained the most by it then gives way.
void relieve(int* levels, const float* exact) {
  while (twiceTheLoad(levels) > 2 * kLargestQuad) {
    const int sign = levels[0] + levels[1] + levels[4] + levels[5] > 0 ? 1 : -1;
    const auto gain = [&](int i) {
      return levels[i] * sign > 0 ? (static_cast<float>(levels[i]) - exact[i]) * static_cast<float>(sign)
                                  : -FLT_MAX;
    };
    levels[std::ranges::max(kQuad, {}, gain)] -= sign;
  }
}

// The neighbours in a window are much alike, so errors that cancel over the taps of a channel do far less
// harm. Rounds those the other way that lose the least by it, if they then still `fit`.
template <typename Fits>
void balance(int* levels, const float* exact, int64_t first, int64_t taps, int64_t stride, const Fits& fits) {
  const auto errorAt = [&](int64_t i) { return static_cast<float>(levels[i]) - exact[i]; };
  float total = 0;
  for (int64_t tap = 0; tap < taps; ++tap) total += errorAt(first + tap * stride);
  const int sign = total > 0 ? 1 : -1;
  for (total = std::abs(total); total > 0.5F; total -= 1) {
    int64_t best = -1;
    float largest = 0;
    for (int64_t i = first; i < first + taps * stride; i += stride) {
      const float error = errorAt(i) * static_cast<float>(sign);
      if (error <= largest) continue;
      levels[i] -= sign;
      if (std::abs(levels[i]) <= kLargestLevel && fits(i)) best = i, largest = error;
      levels[i] += sign;
    }
    if (best < 0) return;
    levels[best] -= sign;
  }
}

void packBytes(const float* weights, int64_t outputs, int64_t depth, int64_t taps,
               const PackedMatrix& packed) {
  const int64_t padded = ceilDiv(depth, kKAlignment) * kKAlignment;
  std::vector<float> row(padded);
  std::vector<int> levels(padded);
  for (int64_t output = 0; output < outputs; ++output, weights += depth) {
    const float unit = largestMagnitude(weights, depth) / kLargestLevel + FLT_MIN, perUnit = 1 / unit;
    for (int64_t i = 0; i < depth; ++i) row[i] = weights[i] * perUnit;
    float load = 2 * kLargestQuad;
    for (int64_t i = 0; i < padded; i += kKAlignment)
      load = std::max({load, twiceTheLoad(&row[i]), twiceTheLoad(&row[i + 2])});
    const float shrink = 2 * kLargestQuad / load;
    for (int64_t i = 0; i < padded; ++i) levels[i] = static_cast<int>(toWhole(row[i] *= shrink));
    for (int64_t i = 0; i < padded; i += kKAlignment)
      relieve(&levels[i], &row[i]), relieve(&levels[i + 2], &row[i + 2]);

    for (int64_t input = 0; taps > 1 && input < depth / taps; ++input) {
      balance(levels.data(), row.data(), input, taps, depth / taps,
              [&](int64_t i) { return twiceTheLoad(&levels[i & ~5]) <= 2 * kLargestQuad; });
    }

    int sum = 0;
    uint8_t* word = packed.bytes + packedOffset(output, 0, depth);
    for (int64_t i = 0; i < padded; i += 4, word += 4 * kPanelWidth) {
      for (int j = 0; j < 4; ++j) word[j] = static_cast<uint8_t>(levels[i + j]), sum += levels[i + j];
    }
    packed.scales[output] = unit / shrink;
    packed.sums[output] = static_cast<float>(sum);
  }
}

float toBfloat16(float x) {
  return std::bit_cast<float>((std::bit_cast<uint32_t>(x) + 0x8000) & 0xffff0000U);
}

// One group of each output of a panel. The loops run across the outputs, so that they vectorize.
struct NibbleGroup {
  using Across = std::array<float, kPanelWidth>;

  void round() {
    Across steps;
    for (int n = 0; n < kPanelWidth; ++n) steps[n] = 1 / (step[n] + 1e-20F);
    for (int64_t i = 0; i < size; ++i) {
      for (int n = 0; n < kPanelWidth; ++n)
        levels[i][n] = toWhole(std::min(15.F, std::max(0.F, (values[i][n] - lowest[n]) * steps[n])));
    }
  }

  // The least-squares line through the values, over their levels.
  void refit() {
    Across q{}, qq{}, x{}, qx{};
    for (int64_t i = 0; i < size; ++i) {
      for (int n = 0; n < kPanelWidth; ++n)
        q[n] += levels[i][n], qq[n] += levels[i][n] * levels[i][n], x[n] += values[i][n],
            qx[n] += levels[i][n] * values[i][n];
    }
    const auto count = static_cast<float>(size);
    for (int n = 0; n < kPanelWidth; ++n) {
      step[n] =
          toBfloat16(std::max(0.F, count * qx[n] - q[n] * x[n]) / std::max(1.F, count * qq[n] - q[n] * q[n]));
      lowest[n] = toBfloat16((x[n] - step[n] * q[n]) / count);
    }
  }

  void fit() {
    constexpr int kRefits = 3;
    Across highest = lowest = values[0];
    for (int64_t i = 1; i < size; ++i) {
      for (int n = 0; n < kPanelWidth; ++n)
        lowest[n] = std::min(lowest[n], values[i][n]), highest[n] = std::max(highest[n], values[i][n]);
    }
    for (int n = 0; n < kPanelWidth; ++n) step[n] = (highest[n] - lowest[n]) / 15;
    for (int i = 0; i < kRefits; ++i) round(), refit();
    round();
  }

  int64_t size = 0;
  std::array<Across, kInt4GroupSize> values{}, levels{};
  Across step{}, lowest{};
};

void packNibbles(const float* weights, int64_t outputs, int64_t depth, const PackedMatrix& packed) {
  for (int64_t n = 0; n < outputs; ++n) {
    packed.scales[n] = largestMagnitude(weights + n * depth, depth) + FLT_MIN;
    packed.sums[n] = 0;
  }
  uint8_t* bytes = packed.bytes;
  for (int64_t first = 0; first < outputs; first += kPanelWidth) {
    const int64_t width = std::min(kPanelWidth, outputs - first);
    for (int64_t start = 0; start < depth; start += kInt4GroupSize, bytes += kInt4GroupBytes) {
      NibbleGroup group{.size = std::min(kInt4GroupSize, depth - start)};
      for (int64_t n = 0; n < width; ++n) {
        const float* own = weights + (first + n) * depth + start;
        const float perUnit = 1 / packed.scales[first + n];
        for (int64_t i = 0; i < group.size; ++i) group.values[i][n] = own[i] * perUnit;
      }
      group.fit();
      for (int64_t n = 0; n < width; ++n) {
        const uint32_t header =
            std::bit_cast<uint32_t>(group.step[n]) | std::bit_cast<uint32_t>(group.lowest[n]) >> 16;
        std::memcpy(bytes + 4 * n, &header, sizeof(header));
        int sum = 0;
        for (int i = 0; i < kInt4GroupSize / 2; ++i) {
          const int low = static_cast<int>(group.levels[i / 4 * 8 + i % 4][n]),
                    high = static_cast<int>(group.levels[i / 4 * 8 + i % 4 + 4][n]);
          bytes[((1 + i / 4) * kPanelWidth + n) * 4 + i % 4] = static_cast<uint8_t>(low | high << 4);
          sum += low + high;
        }
        packed.sums[first + n] +=
            group.step[n] * static_cast<float>(sum) + group.lowest[n] * static_cast<float>(group.size);
      }
    }
  }
}

void packFloats(const float* weights, int64_t outputs, int64_t depth, const PackedMatrix& packed) {
  for (int64_t n = 0; n < outputs; ++n) {
    packed.scales[n] = 1, packed.sums[n] = 0;
    for (int64_t k = 0; k < depth; ++k)
      std::memcpy(packed.bytes + 4 * ((n / kPanelWidth * depth + k) * kPanelWidth + n % kPanelWidth),
                  weights + n * depth + k, 4);
  }
}

}  // namespace

void packMatrix(const float* weights, int64_t outputs, int64_t depth, WeightType type,
                const PackedMatrix& packed, int64_t taps) {
  std::fill_n(packed.bytes, packedBytes(outputs, depth, type), 0);
  if (type == WeightType::Int8) return packBytes(weights, outputs, depth, taps, packed);
  (type == WeightType::Int4 ? packNibbles : packFloats)(weights, outputs, depth, packed);
}

void packDepthwise(const float* weights, int64_t channels, int64_t taps, const PackedMatrix& packed) {
  std::vector<float> exact(taps);
  std::vector<int> levels(taps);
  for (int64_t channel = 0; channel < channels; ++channel, weights += taps) {
    const float scale = packed.scales[channel] = largestMagnitude(weights, taps) / kLargestLevel + FLT_MIN;
    for (int64_t tap = 0; tap < taps; ++tap)
      levels[tap] = static_cast<int>(toWhole(exact[tap] = weights[tap] / scale));
    balance(levels.data(), exact.data(), 0, taps, 1, [](int64_t) { return true; });
    for (int64_t tap = 0; tap < taps; ++tap)
      packed.bytes[tap * channels + channel] = static_cast<uint8_t>(levels[tap]);
    packed.sums[channel] = static_cast<float>(std::reduce(levels.begin(), levels.end()));
  }
}

void packTableRow(const float* values, int64_t width, WeightType type, uint8_t* row) {
  largestMagnitude(values, width);
  const auto [lowest, highest] = std::minmax_element(values, values + width);
  const float levels = type == WeightType::Int4 ? 15 : 255;
  const std::array<float, 2> trailer{*highest / levels - *lowest / levels, *lowest};
  const float steps = 1 / (trailer[0] + FLT_MIN);
  const auto levelOf = [&](int64_t i) {
    return i < width ? static_cast<int>(toWhole(std::min(levels, (values[i] - trailer[1]) * steps))) : 0;
  };
  const int64_t bytes = tableRowBytes(width, type) - kRowTrailerBytes;
  for (int64_t i = 0; i < bytes; ++i)
    row[i] =
        static_cast<uint8_t>(type == WeightType::Int4 ? levelOf(i) | levelOf(bytes + i) << 4 : levelOf(i));
  std::memcpy(row + bytes, trailer.data(), kRowTrailerBytes);
}

}  // namespace jitquant::runtime
