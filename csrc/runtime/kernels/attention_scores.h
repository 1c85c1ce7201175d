// What the attention kernels share: biases and masks, and the steps of the softmax.
#pragma once

#include "runtime/kernels/common/activations.h"
#include "runtime/kernels/common/schedule.h"

namespace jitquant::runtime {
namespace {

inline int64_t workOf(const AttentionParams& params) {
  return params.headCount * (params.queries + 3) * params.keys * (params.keyWidth + params.valueWidth + 20) /
         kLanes;
}

inline float termAt(const ScoreTerm& term, const void* data, int64_t query, int64_t key) {
  const int64_t at = query * term.queryStride + key * term.keyStride;
  return term.isBool ? static_cast<const uint8_t*>(data)[at] : static_cast<const float*>(data)[at];
}

// The term of one query for some keys.
inline Floats termRow(const ScoreTerm& term, const void* data, int64_t query, int64_t key, int64_t count) {
  const int64_t at = query * term.queryStride + key;
  if (term.keyStride == 1)
    return term.isBool ? load(static_cast<const uint8_t*>(data) + at, count)
                       : load(static_cast<const float*>(data) + at, count);
  Floats row{};
  for (int64_t i = 0; i < min(count, kLanes); ++i) row[i] = termAt(term, data, query, key + i);
  return row;
}

inline Floats withTerm(const ScoreTerm& term, float fill, Floats scores, Floats values) {
  if (term.masking == Masking::Fill) return values != 0 ? splat(fill) : scores;
  if (term.masking == Masking::Fused && term.isBool) return values != 0 ? scores : splat(-kInfinity);
  return scores + values;
}

// The largest score of a row that is fully masked so far must not be subtracted.
inline Floats orZero(Floats largest) {
  return largest == -kInfinity ? Floats{} : largest;
}

// Not yet normalized. One too small to matter becomes zero, as sums of subnormal numbers are slow.
inline Floats probabilityOf(Floats score, Floats largest) {
  const Floats power = (score - largest) * kLog2OfE;
  return power < -60 ? Floats{} : exp2(power);
}

inline Floats normalizerOf(const AttentionParams& params, Floats total) {
  return params.maskedRowsGiveZeros ? (total == 0 ? Floats{} : 1 / total) : 1 / total;
}

}  // namespace
}  // namespace jitquant::runtime
