// The two GEMMs of attention, q @ k.T and probabilities @ v, for a band of queries that lie across the lanes.
// Keys and values are then read where they are, and the softmax needs no sums across lanes.
#pragma once

#include "runtime/kernels/attention_scores.h"
#include "runtime/kernels/common/quantize_rows.h"

namespace jitquant::runtime {
namespace {

constexpr int kBandVectors = kRegisters == 32 ? 3 : 2;
constexpr int kBandRows = kRegisters == 32 ? 8 : 4;
constexpr int64_t kBand = kBandVectors * kLanes;
constexpr int64_t kKeyBlock = 64;

using Band = Floats[kBandVectors];

// results[r] = sum over k of scalars[r][k] * bands[k]. Strides count floats, or words of four bytes.
struct BandGemm {
  const float* scalars;
  int64_t rows, rowStride, depth, depthStride;
  const Band* bands;
  Band* results;  // with room for whole tiles of kBandRows
};

template <int Vectors>
[[gnu::noinline]] void multiplyBands(const BandGemm gemm, bool accumulates) {
  for (int64_t first = 0; first < gemm.rows; first += kBandRows) {
    Floats accumulators[kBandRows][Vectors];
    const float* rows[kBandRows];
    JITQUANT_UNROLL
    for (int r = 0; r < kBandRows; ++r) {
      rows[r] = gemm.scalars + min(first + r, gemm.rows - 1) * gemm.rowStride;
      JITQUANT_UNROLL
      for (int v = 0; v < Vectors; ++v)
        accumulators[r][v] = accumulates ? gemm.results[first + r][v] : Floats{};
    }
    for (int64_t k = 0, at = 0; k < gemm.depth; ++k, at += gemm.depthStride) {
      JITQUANT_UNROLL
      for (int r = 0; r < kBandRows; ++r) {
        JITQUANT_UNROLL
        for (int v = 0; v < Vectors; ++v)
          accumulators[r][v] = fma(splat(rows[r][at]), gemm.bands[k][v], accumulators[r][v]);
      }
    }
    JITQUANT_UNROLL
    for (int r = 0; r < kBandRows; ++r) {
      JITQUANT_UNROLL
      for (int v = 0; v < Vectors; ++v) gemm.results[first + r][v] = accumulators[r][v];
    }
  }
}

// The same on words of four bytes, with an even depth. The scalars have rows for whole tiles. `take` is given
// each row, vector and accumulator.
template <bool ScalarsAreUnsigned, int Vectors, typename Take>
[[gnu::noinline]] void multiplyWords(const BandGemm gemm, Take take) {
  constexpr int kRows = kHasDot4 ? kBandRows : kBandRows / 2;
  for (int64_t first = 0; first < gemm.rows; first += kRows) {
    Ints accumulators[kRows][Vectors] = {};
    const float* words = gemm.scalars + first * gemm.rowStride;
    for (int64_t k = 0; k < gemm.depth; k += kHasDot4 ? 1 : 2) {
      JITQUANT_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const float* word = words + r * gemm.rowStride + k * gemm.depthStride;
        JITQUANT_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const Ints a = splatWord(word), c = Ints(gemm.bands[k][v]);
          if constexpr (kHasDot4 && Vectors > 0) {
            accumulators[r][v] =
                ScalarsAreUnsigned ? dot(accumulators[r][v], forDot(a), c) : dot(accumulators[r][v], c, a);
          } else {
            const Ints b = splatWord(word + gemm.depthStride), d = Ints(gemm.bands[k + 1][v]);
            accumulators[r][v] = ScalarsAreUnsigned ? dot(accumulators[r][v], forDot(a), c, forDot(b), d)
                                                    : dot(accumulators[r][v], c, a, d, b);
          }
        }
      }
    }
    JITQUANT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      JITQUANT_UNROLL
      for (int v = 0; v < Vectors; ++v) take(first + r, v, accumulators[r][v]);
    }
  }
}

class FloatGemms {
 public:
  FloatGemms(const AttentionParams& params, Workspace&) : params_(params) {}

  void startHead(const AttentionHead& head) { head_ = &head; }

  void startQueries(Band* queries, int64_t vectors) {
    queries_ = queries;
    vectors_ = vectors;
  }

  void score(int64_t key, int64_t count, Band* scores) const {
    multiply({head_->keys + key * params_.keyStride, count, params_.keyStride, params_.keyWidth, 1, queries_,
              scores},
             false);
  }

  // Replaces the scores of one vector of queries by their unnormalized probabilities, and returns their sum.
  static Floats weigh(int64_t, int64_t count, Band* scores, int64_t v, Floats largest) {
    Floats sum{};
    for (int64_t k = 0; k < count; ++k) sum += scores[k][v] = probabilityOf(scores[k][v], largest);
    return sum;
  }

  // outputs = outputs * decay + probabilities @ values
  void mix(int64_t key, int64_t count, Band* weights, const Band& decay, Band* outputs) const {
    for (int64_t i = 0; key > 0 && i < params_.valueWidth; ++i) {
      for (int64_t v = 0; v < vectors_; ++v) outputs[i][v] *= decay[v];
    }
    multiply({head_->values + key * params_.valueStride, params_.valueWidth, 1, count, params_.valueStride,
              weights, outputs},
             key > 0);
  }

 private:
  void multiply(const BandGemm& gemm, bool accumulates) const {
    withConstant<kBandVectors>(vectors_, [&](auto v) { multiplyBands<v.value>(gemm, accumulates); });
  }

  const AttentionParams& params_;
  const AttentionHead* head_ = nullptr;
  const Band* queries_ = nullptr;
  int64_t vectors_ = 0;
};

}  // namespace
}  // namespace jitquant::runtime
