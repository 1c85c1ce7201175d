#include "runtime/packing.h"

namespace jitquant::runtime {
namespace {

void layOutFloat32(const float* weights, int64_t n, int64_t k, const PackedMatrix& packed) {
  std::fill_n(packed.bytes, packedBytes(n, k, WeightType::Float32), 0);
  for (int64_t output = 0; output < n; ++output) {
    packed.scales[output] = 1;
    packed.sums[output] = 0;
    for (int64_t i = 0; i < k; ++i)
      std::memcpy(packed.bytes + 4 * ((output / kPanelWidth * k + i) * kPanelWidth + output % kPanelWidth),
                  weights + output * k + i, 4);
  }
}

void roundInt4ToNearest(Int4Group& group) {
  group.spanValues();
  for (float& step : group.step) step = roundToBfloat16(step);
  for (float& lowest : group.lowest) lowest = roundToBfloat16(lowest);
  group.round();
}

}  // namespace

void packMatrix(const float* weights, int64_t n, int64_t k, WeightType type, const PackedMatrix& packed) {
  if (type == WeightType::Float32) return layOutFloat32(weights, n, k, packed);
  if (type == WeightType::Int4) return layOutInt4(weights, n, k, packed, roundInt4ToNearest);
  layOutInt8(weights, n, k, packed, [](Int8Row& row, const float* own) { row.roundForGemm(own); });
}

void packDepthwise(const float* weights, int64_t channels, int64_t taps, const PackedMatrix& packed) {
  layOutDepthwise(weights, channels, taps, packed,
                  [](Int8Row& row, const float* own) { row.roundForDepthwise(own); });
}

void packTableRow(const float* values, int64_t width, WeightType type, uint8_t* row) {
  maxAbsOfWeights(values, width);
  const auto [lowest, highest] = std::minmax_element(values, values + width);
  const float qmax = type == WeightType::Int4 ? 15 : 255;
  const std::array<float, 2> trailer{*highest / qmax - *lowest / qmax, *lowest};
  const float perStep = 1 / (trailer[0] + FLT_MIN);
  const auto quantized = [&](int64_t i) {
    return i < width ? static_cast<int>(roundToEven(std::min(qmax, (values[i] - trailer[1]) * perStep))) : 0;
  };
  const int64_t bytes = tableRowBytes(width, type) - kRowTrailerBytes;
  for (int64_t i = 0; i < bytes; ++i)
    row[i] = static_cast<uint8_t>(type == WeightType::Int4 ? quantized(i) | quantized(bytes + i) << 4
                                                           : quantized(i));
  std::memcpy(row + bytes, trailer.data(), kRowTrailerBytes);
}

}  // namespace jitquant::runtime
