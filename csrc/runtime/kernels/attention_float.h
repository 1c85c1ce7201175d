// Attention in float. Keys and values are read where they lie.
#pragma once

#include "runtime/kernels/attention_band.h"
#include "runtime/kernels/common/quantize_rows.h"

namespace jitquant::runtime {
namespace {

// results[r] = sum over k of scalars[r][k] * bands[k]. Strides count floats.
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

class FloatAttentionKernel {
 public:
  FloatAttentionKernel(const AttentionParams& params, int64_t, Workspace& workspace)
      : params_(params),
        queries_(workspace.take<Band>(roundUp(params.keyWidth, 16))),
        outputs_(workspace.take<Band>(roundUp(params.valueWidth, kBandRows))),
        scores_(workspace.take<Band>(kKeyBlock)) {}

  int64_t tasks() const { return QueryBand::tasksOf(params_); }
  int64_t work() const { return workOf(params_); }

  void run(Range tasks) const {
    for (int64_t task = tasks.begin; task < tasks.end; ++task) attend(QueryBand(params_, task));
  }

 private:
  void attend(const QueryBand& band) const {
    const auto multiply = [&](const BandGemm& gemm, bool accumulates) {
      withConstant<kBandVectors>(band.vectors, [&](auto v) { multiplyBands<v.value>(gemm, accumulates); });
    };
    band.load(queries_);
    Band largest, total;
    for (int v = 0; v < kBandVectors; ++v) largest[v] = splat(-kInfinity), total[v] = Floats{};
    for (int64_t key = 0; key < band.keys; key += kKeyBlock) {
      const int64_t size = min(kKeyBlock, band.keys - key);
      multiply({band.head.keys + key * params_.keyStride, size, params_.keyStride, params_.keyWidth, 1,
                queries_, scores_},
               false);
      for (int64_t v = 0; v < band.vectors; ++v) {
        if (band.first == 0)
          prefetchNextHead(band, key + size * v / band.vectors, key + size * (v + 1) / band.vectors);
        band.mask(scores_, key, size, v);
        const Floats now = largestScore(size, v, largest[v]), reference = orZero(now),
                     decay = probabilityOf(largest[v], reference);
        Band *scores = scores_, *outputs = outputs_;
        Floats sum{};
        for (int64_t k = 0; k < size; ++k) sum += scores[k][v] = probabilityOf(scores[k][v], reference);
        for (int64_t i = 0, width = params_.valueWidth; key > 0 && i < width; ++i) outputs[i][v] *= decay;
        total[v] = fma(total[v], decay, sum), largest[v] = now;
      }
      multiply({band.head.values + key * params_.valueStride, params_.valueWidth, 1, size,
                params_.valueStride, scores_, outputs_},
               key > 0);
    }
    for (int64_t v = 0; v < band.vectors; ++v)
      band.store(v, [&, normalizer = normalizerOf(params_, total[v])](int64_t i) {
        return outputs_[i][v] * normalizer;
      });
  }

  // A short head reads each of its rows only a few times, and they lie too far apart for the CPU to foresee.
  void prefetchNextHead(const QueryBand& band, int64_t first, int64_t end) const {
    const AttentionHead* next = &band.head + 1;
    if (next == params_.heads + params_.headCount) return;
    const auto prefetchRow = [](const float* row, int64_t width) {
      for (int64_t i = 0; i < width; i += kCacheLine / sizeof(float)) prefetchToL2(row + i);
    };
    for (int64_t i = first; i < end; ++i) {
      prefetchRow(next->keys + i * params_.keyStride, params_.keyWidth);
      prefetchRow(next->values + i * params_.valueStride, params_.valueWidth);
      if (i < band.count) prefetchRow(next->queries + i * params_.queryStride, params_.keyWidth);
    }
  }

  Floats largestScore(int64_t size, int64_t v, Floats earlier) const {
    Floats tops[kChains] = {earlier, earlier, earlier, earlier};
    for (int64_t k = size; k % kChains != 0; ++k) scores_[k][v] = splat(-kInfinity);
    for (int64_t k = 0; k < size; k += kChains) {
      JITQUANT_UNROLL
      for (int i = 0; i < kChains; ++i) tops[i] = max(scores_[k + i][v], tops[i]);
    }
    return max(max(tops[0], tops[1]), max(tops[2], tops[3]));
  }

  const AttentionParams& params_;
  Band *queries_, *outputs_, *scores_;
};

}  // namespace
}  // namespace jitquant::runtime
