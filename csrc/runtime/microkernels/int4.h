// uint8 activations times 4-bit weights, straight from their packed form. A weight is
// `step * nibble + lowest`, with both as bfloat16 in its group's header word.
#pragma once

#include "runtime/microkernels/vector.h"

namespace jitquant::runtime {
namespace {

struct Int4Loops {
  static constexpr WeightType kWeightType = WeightType::Int4;
  static constexpr bool kAccumulatesInts = false;
  // Each row needs registers for its group's accumulators too.
  static constexpr int kMR = max(2, runtime::kMR / 2), kKR = kInt4GroupSize;
  static constexpr int64_t kStepBytes = kInt4GroupBytes;

  template <int Rows, int Vectors>
  static void multiply(RegisterTile& tile) {
    Floats totals[Rows][Vectors] = {};
    const int64_t groups = tile.steps;
    const float* groupSums = tile.groupSums;
    forKSteps<Rows, Vectors, prefetchesPerStep<Int4Loops>(Rows), kKR, kStepBytes>(
        tile, tile.steps, [&](const auto& rows, int64_t offset, const auto& weights) {
          Ints accumulators[Rows][Vectors] = {};
          JITQUANT_UNROLL
          for (int part = 0; part < kKR / 8; ++part) {
            JITQUANT_UNROLL
            for (int v = 0; v < Vectors; ++v) {
              const Ints both = loadInts(weights[v] + (part + 1) * kPanelRowBytes);
              const Ints first = both & 0x0f0f0f0f, second = (both >> 4) & 0x0f0f0f0f;
              JITQUANT_UNROLL
              for (int r = 0; r < Rows; ++r) {
                const uint8_t* values = rows[r] + offset + part * 8;
                accumulators[r][v] = dot(accumulators[r][v], forDot(splatWord(values)), first,
                                         forDot(splatWord(values + 4)), second);
              }
            }
          }
          JITQUANT_UNROLL
          for (int v = 0; v < Vectors; ++v) {
            const Words header = Words(loadInts(weights[v]));
            const Floats step = Floats(header & 0xffff0000U), lowest = Floats(header << 16);
            JITQUANT_UNROLL
            for (int r = 0; r < Rows; ++r)
              totals[r][v] += fma(toFloats(accumulators[r][v]), step, lowest * groupSums[r * groups]);
          }
          ++groupSums;
        });
    storeAccumulators(totals, tile.accumulators);
  }
};

}  // namespace
}  // namespace jitquant::runtime
