// uint8 activations times int8 weights, with the ISA's `dot`.
#pragma once

#include "runtime/microkernels/vector.h"

namespace jitquant::runtime {
namespace {

struct Int8Loops {
  static constexpr WeightType kWeightType = WeightType::Int8;
  static constexpr bool kAccumulatesInts = true;
  static constexpr int kMR = runtime::kMR, kKR = kKAlignment;
  static constexpr int64_t kStepBytes = 2 * kPanelRowBytes;

  template <int Rows, int Vectors>
  static void multiply(RegisterTile& tile) {
    if constexpr (kHasDot4 && (Rows + 2) * Vectors + 2 > kRegisters) {
      multiplyByFours<Rows, Vectors>(tile);
    } else {
      multiplyByEights<Rows, Vectors>(tile);
    }
  }

  template <int Rows, int Vectors>
  static void multiplyByEights(RegisterTile& tile) {
    // With few accumulators, each would wait for its own last product.
    constexpr bool kHasTwoChains = kHasDot4 && Rows * Vectors <= 4;
    Ints accumulators[Rows][Vectors] = {}, others[Rows][Vectors] = {};
    forKSteps<Rows, Vectors, prefetchesPerStep<Int8Loops>(Rows), kKR, kStepBytes>(
        tile, tile.steps, [&](const auto& rows, int64_t offset, const auto& weights) {
          Ints first[Vectors], second[Vectors];
          JITQUANT_UNROLL
          for (int v = 0; v < Vectors; ++v)
            first[v] = loadInts(weights[v]), second[v] = loadInts(weights[v] + kPanelRowBytes);
          JITQUANT_UNROLL
          for (int r = 0; r < Rows; ++r) {
            const Ints a = forDot(splatWord(rows[r] + offset)), b = forDot(splatWord(rows[r] + offset + 4));
            JITQUANT_UNROLL
            for (int v = 0; v < Vectors; ++v) {
              Ints& own = accumulators[r][v];
              if constexpr (kHasTwoChains) {
                own = dot(own, a, first[v]), others[r][v] = dot(others[r][v], b, second[v]);
              } else {
                own = dot(own, a, first[v], b, second[v]);
              }
            }
          }
        });
    JITQUANT_UNROLL
    for (int i = 0; i < (kHasTwoChains ? Rows * Vectors : 0); ++i)
      accumulators[i / Vectors][i % Vectors] += others[i / Vectors][i % Vectors];
    finishTile(accumulators, tile);
  }

  // For a tile that leaves no registers for the weights of eight inputs.
  template <int Rows, int Vectors>
  static void multiplyByFours(RegisterTile& tile) {
    Ints accumulators[Rows][Vectors] = {};
    forKSteps<Rows, Vectors, prefetchesPerStep<Int8Loops>(Rows) / 2, kKR / 2, kPanelRowBytes>(
        tile, 2 * tile.steps, [&](const auto& rows, int64_t offset, const auto& weights) {
          Ints words[Vectors];
          JITQUANT_UNROLL
          for (int v = 0; v < Vectors; ++v) words[v] = loadInts(weights[v]);
          JITQUANT_UNROLL
          for (int r = 0; r < Rows; ++r) {
            const Ints values = forDot(splatWord(rows[r] + offset));
            JITQUANT_UNROLL
            for (int v = 0; v < Vectors; ++v) accumulators[r][v] = dot(accumulators[r][v], values, words[v]);
          }
        });
    finishTile(accumulators, tile);
  }
};

}  // namespace
}  // namespace jitquant::runtime
