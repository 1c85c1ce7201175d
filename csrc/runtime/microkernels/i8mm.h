// uint8 activations times int8 weights with Arm's i8mm. One usmmla multiplies eight inputs of two rows with
// eight inputs of two outputs. Neither operand lies that way, so each M block and each N block is interleaved
// once, and the inner loop only loads and multiplies:
//
//   rows      [tile][step][pair]  row 0: k0 ... k7 | row 1: k0 ... k7
//   weights   [step][pair]        output 0: k0 ... k7 | output 1: k0 ... k7
#pragma once

#include "runtime/microkernels/microkernel.h"

namespace jitquant::runtime {
namespace {

class I8mmMicrokernel {
 public:
  static constexpr WeightType kWeightType = WeightType::Int8;
  static constexpr bool kAccumulatesInts = true;
  static constexpr RowAccess kRowAccess = RowAccess::ByPointer;
  static constexpr int64_t kMR = 6, kKR = kKAlignment;  // 24 accumulators
  struct Scope {};

  I8mmMicrokernel(const GemmShape& shape, Workspace& workspace)
      : steps_(ceilDiv(shape.weights.k, kKR)),
        segments_(shape.segments),
        rows_(workspace.take<uint8x16_t>(ceilDiv(shape.blockRows, kMR) * steps_ * kRowPairs)),
        weights_(workspace.take<Ints>(steps_ * kOutputPairs)) {}

  static int64_t chunkRows(int64_t remaining) { return min(remaining, 8 * kMR); }

  // The last row stands in for those that a tile lacks.
  void startBlock(const RowBlock& block) {
    const int64_t bytes = steps_ / segments_ * kKR;
    for (int64_t row = 0; row < block.count; row += 2) {
      uint8x16_t* to = rows_ + row / kMR * steps_ * kRowPairs + row % kMR / 2;
      for (int64_t segment = 0; segment < segments_; ++segment) {
        const uint8_t *upper = block.starts[row * segments_ + segment],
                      *lower = block.starts[min(row + 1, block.count - 1) * segments_ + segment];
        for (int64_t k = 0; k < bytes; k += kKR, to += kRowPairs)
          *to = vcombine_u8(vld1_u8(upper + k), vld1_u8(lower + k));
      }
    }
  }

  void startWeights(const WeightBlock& weights) {
    vectors_ = weights.count, next_ = weights.next ? weights.next : weights.vectors[0];
    const uint8_t* from = weights.vectors[0];
    for (Ints *to = weights_, *end = to + steps_ * kOutputPairs; to != end;
         to += kOutputPairs, from += kStepBytes) {
      JITQUANT_UNROLL
      for (int v = 0; v < kNRVectors; ++v) {
        const Ints first = loadInts(from + v * kVectorBytes),
                   second = loadInts(from + v * kVectorBytes + kPanelRowBytes);
        to[2 * v] = vzip1q_s32(first, second), to[2 * v + 1] = vzip2q_s32(first, second);
      }
    }
  }

  void run(int64_t row, int64_t rows, Floats* accumulators) const {
    for (const int64_t end = row + rows; row < end; row += kMR, accumulators += kMR * kNRVectors) {
      withConstant<kRowPairs>(ceilDiv(end - row, 2), [&](auto pairs) {
        withConstant<2>(ceilDiv(vectors_, 2), [&](auto halves) {
          multiply<pairs.value, 2 * halves.value>(rows_ + row / kMR * steps_ * kRowPairs, accumulators);
        });
      });
    }
  }

 private:
  static_assert(kNR == kPanelWidth && kActivationOffset == 0);
  static constexpr int kRowPairs = kMR / 2, kOutputPairs = kNR / 2;
  static constexpr int64_t kStepBytes = 2 * kPanelRowBytes;

  template <int Pairs, int Vectors>
  [[gnu::noinline]] void multiply(const uint8x16_t* rows, Floats* accumulators) const {
    Ints squares[Pairs][2 * Vectors] = {};
    const uint8_t* next = next_;
    for (const Ints *weights = weights_, *end = weights + steps_ * kOutputPairs; weights != end;
         weights += kOutputPairs, rows += kRowPairs, next += kStepBytes) {
      __builtin_prefetch(next, 0, 2);
      JITQUANT_UNROLL
      for (int n = 0; n < 2 * Vectors; ++n) {
        JITQUANT_UNROLL
        for (int p = 0; p < Pairs; ++p)
          squares[p][n] = vusmmlaq_s32(squares[p][n], rows[p], vreinterpretq_s8_s32(weights[n]));
      }
    }
    JITQUANT_UNROLL
    for (int p = 0; p < Pairs; ++p) {
      JITQUANT_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const auto left = float64x2_t(squares[p][2 * v]), right = float64x2_t(squares[p][2 * v + 1]);
        accumulators[2 * p * kNRVectors + v] = Floats(vzip1q_f64(left, right));
        accumulators[(2 * p + 1) * kNRVectors + v] = Floats(vzip2q_f64(left, right));
      }
    }
  }

  const int64_t steps_, segments_;
  uint8x16_t* rows_;
  Ints* weights_;
  const uint8_t* next_ = nullptr;
  int64_t vectors_ = 0;
};

}  // namespace
}  // namespace jitquant::runtime
