// Float activations times float or int8 weights. All of these add their products in the same order.
#pragma once

#include "runtime/microkernels/vector.h"

namespace jitquant::runtime {
namespace {

// Byte `index` of each word, as a signed number.
inline Floats signedByte(Ints words, int index) {
  return toFloats(Ints(Words(words) << (24 - 8 * index)) >> 24);
}

// With int8 weights, K must be a multiple of 4.
template <WeightType Type, int MaxRows>
struct FloatLoopsOf {
  static constexpr WeightType kWeightType = Type;
  static constexpr bool kAccumulatesInts = false;
  static constexpr int kMR = MaxRows, kKR = Type == WeightType::Int8 ? 4 : 1;
  static constexpr int64_t kStepBytes = kPanelRowBytes;

  template <int Rows, int Vectors>
  static void multiply(RegisterTile& tile) {
    Floats accumulators[Rows][Vectors] = {};
    forKSteps<Rows, Vectors, prefetchesPerStep<FloatLoopsOf>(Rows), kKR * sizeof(float), kStepBytes>(
        tile, tile.steps, [&](const auto& rows, int64_t offset, const auto& weights) {
          JITQUANT_UNROLL
          for (int k = 0; k < kKR; ++k) {
            Floats own[Vectors];
            JITQUANT_UNROLL
            for (int v = 0; v < Vectors; ++v)
              own[v] = kKR == 1 ? Floats(loadInts(weights[v])) : signedByte(loadInts(weights[v]), k);
            JITQUANT_UNROLL
            for (int r = 0; r < Rows; ++r) {
              const Floats x = Floats(splatWord(rows[r] + offset + k * sizeof(float)));
              JITQUANT_UNROLL
              for (int v = 0; v < Vectors; ++v) accumulators[r][v] = fma(x, own[v], accumulators[r][v]);
            }
          }
        });
    storeAccumulators(accumulators, tile.accumulators);
  }
};

// A float microkernel needs no registers for partial products.
constexpr int kFloatMR = min(8, (kRegisters - kNRVectors - 1) / kNRVectors);
using FloatMicrokernel = VectorMicrokernel<FloatLoopsOf<WeightType::Float32, kFloatMR>>;

// For so few rows that reading the weights is the limit: it converts them in registers.
using WeightOnlyMicrokernel = VectorMicrokernel<FloatLoopsOf<WeightType::Int8, 4>>;

// For more rows: it converts each N block of int8 weights to floats once.
class WideningMicrokernel : public FloatMicrokernel {
 public:
  static constexpr WeightType kWeightType = WeightType::Int8;

  WideningMicrokernel(const GemmShape& shape, Workspace& workspace)
      : FloatMicrokernel(shape, workspace),
        k_(roundUp(shape.weights.k, 4)),
        floats_(workspace.take<float>(roundUp(kNR, kPanelWidth) * k_)) {}

  void startWeights(const WeightBlock& weights) {
    WeightBlock widened = weights;
    for (int64_t v = 0; v < weights.count; ++v) {
      float* to = floats_ + v * kLanes / kPanelWidth * kPanelWidth * k_ + v * kLanes % kPanelWidth;
      widened.vectors[v] = reinterpret_cast<const uint8_t*>(to);
      for (int64_t k = 0; k < k_; k += 4) {
        const Ints words = loadInts(weights.vectors[v] + k * kPanelWidth);
        JITQUANT_UNROLL
        for (int i = 0; i < 4; ++i) store(to + (k + i) * kPanelWidth, signedByte(words, i));
      }
    }
    FloatMicrokernel::startWeights(widened);
  }

 private:
  const int64_t k_;
  float* floats_;
};

}  // namespace
}  // namespace jitquant::runtime
