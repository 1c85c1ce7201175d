// Lays weights out as the kernels read them. The templates leave the rounding to their caller; the quantizer
// uses them too. The functions at the end round to nearest, for a device.
#pragma once

#include <cstring>

#include "runtime/rounding.h"

namespace jitquant::runtime {

// Each of these has a scale and a sum for each output: see ChannelRow.
struct PackedMatrix {
  uint8_t* bytes;
  float *scales, *sums;
};

// `weights` is [N][K]. `round(row, weights)` fills an Int8Row from those of one output.
template <typename Round>
void layOutInt8(const float* weights, int64_t n, int64_t k, const PackedMatrix& packed, const Round& round) {
  std::fill_n(packed.bytes, packedBytes(n, k, WeightType::Int8), 0);
  Int8Row row(k);
  for (int64_t output = 0; output < n; ++output) {
    round(row, weights + output * k);
    const int* quantized = row.quantized.data();
    int sum = 0;
    uint8_t* word = packed.bytes + packedOffset(output, 0, k);
    for (int64_t i = 0; i < k; i += 4, word += 4 * kPanelWidth) {
      for (int j = 0; j < 4; ++j) word[j] = static_cast<uint8_t>(quantized[i + j]), sum += quantized[i + j];
    }
    packed.scales[output] = row.scale;
    packed.sums[output] = static_cast<float>(sum);
  }
}

// From [channels][taps] to int8 [taps][channels]. `round` is as above.
template <typename Round>
void layOutDepthwise(const float* weights, int64_t channels, int64_t taps, const PackedMatrix& packed,
                     const Round& round) {
  Int8Row row(taps);
  for (int64_t channel = 0; channel < channels; ++channel) {
    round(row, weights + channel * taps);
    int sum = 0;
    for (int64_t tap = 0; tap < taps; ++tap) {
      packed.bytes[tap * channels + channel] = static_cast<uint8_t>(row.quantized[tap]);
      sum += row.quantized[tap];
    }
    packed.scales[channel] = row.scale;
    packed.sums[channel] = static_cast<float>(sum);
  }
}

// `weights` is [N][K]. `round(group)` sets the quantized values of an Int4Group, and its `step` and `lowest`,
// which must be bfloat16. They are in units of each output's scale, its largest weight.
template <typename Round>
void layOutInt4(const float* weights, int64_t n, int64_t k, const PackedMatrix& packed, const Round& round) {
  std::fill_n(packed.bytes, packedBytes(n, k, WeightType::Int4), 0);
  for (int64_t output = 0; output < n; ++output) {
    packed.scales[output] = maxAbsOfWeights(weights + output * k, k) + FLT_MIN;
    packed.sums[output] = 0;
  }
  uint8_t* bytes = packed.bytes;
  for (int64_t first = 0; first < n; first += kPanelWidth) {
    const int64_t width = std::min(kPanelWidth, n - first);
    for (int64_t start = 0; start < k; start += kInt4GroupSize, bytes += kInt4GroupBytes) {
      Int4Group group{.size = std::min(kInt4GroupSize, k - start)};
      for (int64_t j = 0; j < width; ++j) {
        const float* own = weights + (first + j) * k + start;
        const float perUnit = 1 / packed.scales[first + j];
        for (int64_t i = 0; i < group.size; ++i) group.exact[i][j] = own[i] * perUnit;
      }
      round(group);
      for (int64_t j = 0; j < width; ++j) {
        const uint32_t header =
            std::bit_cast<uint32_t>(group.step[j]) | std::bit_cast<uint32_t>(group.lowest[j]) >> 16;
        std::memcpy(bytes + 4 * j, &header, sizeof(header));
        int sum = 0;
        for (int i = 0; i < kInt4GroupSize / 2; ++i) {
          const int low = static_cast<int>(group.quantized[i / 4 * 8 + i % 4][j]),
                    high = static_cast<int>(group.quantized[i / 4 * 8 + i % 4 + 4][j]);
          bytes[((1 + i / 4) * kPanelWidth + j) * 4 + i % 4] = static_cast<uint8_t>(low | high << 4);
          sum += low + high;
        }
        packed.sums[first + j] +=
            group.step[j] * static_cast<float>(sum) + group.lowest[j] * static_cast<float>(group.size);
      }
    }
  }
}

// `weights` is [N][K], and finite. The K of a convolution is [taps][channels].
void packMatrix(const float* weights, int64_t n, int64_t k, WeightType type, const PackedMatrix& packed);

void packDepthwise(const float* weights, int64_t channels, int64_t taps, const PackedMatrix& packed);

void packTableRow(const float* values, int64_t width, WeightType type, uint8_t* row);

}  // namespace jitquant::runtime
