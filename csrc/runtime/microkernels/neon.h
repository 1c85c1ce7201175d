// uint8 activations times int8 weights with Arm's dot products. One load holds eight inputs of a row, and
// each instruction picks four of them by their lane, so the loop has no broadcasts.
#pragma once

#include "runtime/microkernels/vector.h"

namespace jitquant::runtime {
namespace {

struct NeonDotLoops {
  static constexpr WeightType kWeightType = WeightType::Int8;
  static constexpr bool kAccumulatesInts = true;
  static constexpr int kMR = runtime::kMR, kKR = kKAlignment;
  static constexpr int64_t kStepBytes = 2 * kPanelRowBytes;

  template <int Lane>
  static Ints dotWithLane(Ints accumulators, uint8x8_t values, Ints weights) {
#ifdef __ARM_FEATURE_MATMUL_INT8
    return vsudotq_lane_s32(accumulators, vreinterpretq_s8_s32(weights), values, Lane);
#else
    return vdotq_lane_s32(accumulators, vreinterpretq_s8_s32(weights), vreinterpret_s8_u8(values), Lane);
#endif
  }

  template <int Rows, int Vectors>
  static void multiply(RegisterTile& tile) {
    Ints accumulators[Rows][Vectors] = {};
    forKSteps<Rows, Vectors, prefetchesPerStep<NeonDotLoops>(Rows), kKR, kStepBytes>(
        tile, tile.steps, [&](const auto& rows, int64_t offset, const auto& weights) {
          uint8x8_t values[Rows];
          JITQUANT_UNROLL
          for (int r = 0; r < Rows; ++r)
            values[r] = vld1_u8(rows[r] + offset) ^ uint8_t { kActivationOffset };
          JITQUANT_UNROLL
          for (int v = 0; v < Vectors; ++v) {
            const Ints first = loadInts(weights[v]), second = loadInts(weights[v] + kPanelRowBytes);
            JITQUANT_UNROLL
            for (int r = 0; r < Rows; ++r)
              accumulators[r][v] = dotWithLane<0>(accumulators[r][v], values[r], first);
            JITQUANT_UNROLL
            for (int r = 0; r < Rows; ++r)
              accumulators[r][v] = dotWithLane<1>(accumulators[r][v], values[r], second);
          }
        });
    finishTile(accumulators, tile);
  }
};

}  // namespace
}  // namespace jitquant::runtime
