// Attention works on a band of queries that lie across the lanes, and on one block of keys at a time, with an
// online softmax as in FlashAttention. The scores then stay in L1, and the softmax needs no sums across
// lanes.
#pragma once

#include "runtime/kernels/attention_scores.h"

namespace jitquant::runtime {
namespace {

constexpr int kBandVectors = kRegisters == 32 ? 3 : 2;
constexpr int kBandRows = kRegisters == 32 ? 8 : 4;  // of a register tile
constexpr int64_t kBand = kBandVectors * kLanes;
constexpr int64_t kKeyBlock = 64;

using Band = Floats[kBandVectors];

// The queries of one task.
class QueryBand {
 public:
  static int64_t tasksOf(const AttentionParams& params) {
    return params.headCount * ceilDiv(params.queries, kBand);
  }

  QueryBand(const AttentionParams& params, int64_t task)
      : head(params.heads[task / ceilDiv(params.queries, kBand)]),
        first(task % ceilDiv(params.queries, kBand) * kBand),
        count(min(kBand, params.queries - first)),
        vectors(ceilDiv(count, kLanes)),
        keys(params.isCausal ? min(params.keys, first + count) : params.keys),
        params_(params) {}

  // Fills queries[i] with their scaled element i. Up to a multiple of kKAlignment, zeros follow.
  void load(Band* queries) const {
    for (int64_t v = 0; v < vectors; ++v) {
      for (int64_t start = 0; start < roundUp(params_.keyWidth, kKAlignment); start += kLanes) {
        Floats square[kLanes];
        const int64_t width = max(0, params_.keyWidth - start);
        JITQUANT_UNROLL
        for (int64_t lane = 0; lane < kLanes; ++lane) {
          const float* row =
              head.queries + queryAt(v, lane) * params_.queryStride + min(start, params_.keyWidth);
          __builtin_prefetch(row + kBand * params_.queryStride, 0, 2);
          square[lane] = runtime::load(row, width) * params_.scale;
        }
        transpose(square);
        JITQUANT_UNROLL
        for (int64_t i = 0; i < kLanes; ++i) queries[start + i][v] = square[i];
      }
    }
  }

  bool masks(int64_t key, int64_t size, int64_t v) const {
    return params_.termCount > 0 || (params_.isCausal && key + size - 1 > first + v * kLanes);
  }

  // Applies the biases and masks to one vector of the scores of `size` keys.
  void mask(Band* scores, int64_t key, int64_t size, int64_t v) const {
    for (int64_t term = 0; term < params_.termCount; ++term) {
      if (!isFloatMatrix(term)) {
        applyTerm(term, scores, key, size, v);
      } else if (isFloatMatrix(term + 1)) {
        addMatrices<2>(term++, scores, key, size, v);
      } else {
        addMatrices<1>(term, scores, key, size, v);
      }
    }
    for (int64_t lead = first + v * kLanes - key, k = max(0, lead + 1); params_.isCausal && k < size; ++k)
      scores[k][v] = laneNumbers() < static_cast<float>(k - lead) ? splat(-kInfinity) : scores[k][v];
  }

  // `elementOf(i)` is element i of the results of one vector of queries.
  template <typename ElementOf>
  void store(int64_t v, ElementOf elementOf) const {
    for (int64_t start = 0; start < params_.valueWidth; start += kLanes) {
      Floats square[kLanes];
      JITQUANT_UNROLL
      for (int64_t i = 0; i < kLanes; ++i) square[i] = elementOf(min(start + i, params_.valueWidth - 1));
      transpose(square);
      for (int64_t lane = 0; lane < min(kLanes, count - v * kLanes); ++lane) {
        float* row = head.output + queryAt(v, lane) * params_.outputStride + start;
        __builtin_prefetch(row + kBand * params_.outputStride, 1, 2);
        runtime::store(row, square[lane], params_.valueWidth - start);
      }
    }
  }

  const AttentionHead& head;
  const int64_t first, count, vectors;
  const int64_t keys;  // that these queries can see

 private:
  int64_t queryAt(int64_t v, int64_t lane) const { return first + min(v * kLanes + lane, count - 1); }

  bool isFloatMatrix(int64_t term) const {
    if (term >= params_.termCount) return false;
    const ScoreTerm& own = params_.terms[term];
    return !own.isBool && own.masking != Masking::Fill && own.queryStride != 0 && own.keyStride == 1;
  }

  // Two terms are added up first, so that they are transposed once.
  template <int Count>
  [[gnu::noinline]] void addMatrices(int64_t term, Band* scores, int64_t key, int64_t size, int64_t v) const {
    forVectors(size, [&](int64_t k, int64_t lanes) {
      Floats square[kLanes];
      JITQUANT_UNROLL
      for (int i = 0; i < Count; ++i) {
        const int64_t stride = params_.terms[term + i].queryStride;
        const float* row = static_cast<const float*>(head.terms[term + i]) + queryAt(v, 0) * stride + key + k;
        JITQUANT_UNROLL
        for (int lane = 0; lane < kLanes; ++lane, row += v * kLanes + lane < count ? stride : 0)
          square[lane] = i == 0 ? runtime::load(row, lanes) : square[lane] + runtime::load(row, lanes);
      }
      transpose(square);
      JITQUANT_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (i < lanes) scores[k + i][v] += square[i];
      }
    });
  }

  void applyTerm(int64_t term, Band* scores, int64_t key, int64_t size, int64_t v) const {
    const ScoreTerm own = params_.terms[term];
    const void* data = head.terms[term];
    const float fill = params_.fill;
    if (own.queryStride == 0) {
      for (int64_t k = 0; k < size; ++k)
        scores[k][v] = withTerm(own, fill, scores[k][v], splat(termAt(own, data, 0, key + k)));
      return;
    }
    for (int64_t k = 0; k < size; k += kLanes) {
      Floats square[kLanes];
      for (int64_t lane = 0; lane < kLanes; ++lane)
        square[lane] = termRow(own, data, queryAt(v, lane), key + k, size - k);
      transpose(square);
      for (int64_t i = 0; i < min(kLanes, size - k); ++i)
        scores[k + i][v] = withTerm(own, fill, scores[k + i][v], square[i]);
    }
  }

  const AttentionParams& params_;
};

}  // namespace
}  // namespace jitquant::runtime
