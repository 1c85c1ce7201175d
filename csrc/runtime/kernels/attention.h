// softmax(q @ k.T * scale + biases and mask) @ v, one block of keys at a time with an online softmax, as in
// FlashAttention. The scores never leave the cache.
#pragma once

#include "runtime/kernels/attention_decode.h"
#include "runtime/kernels/attention_int8.h"

namespace jitquant::runtime {
namespace {

template <typename Gemms>
class BandAttentionKernel {
 public:
  BandAttentionKernel(const AttentionParams& params, int64_t, Workspace& workspace)
      : params_(params),
        bands_(ceilDiv(params.queries, kBand)),
        gemms_(params, workspace),
        queries_(workspace.take<Band>(roundUp(params.keyWidth, 64))),
        outputs_(workspace.take<Band>(roundUp(params.valueWidth, 16))),
        scores_(workspace.take<Band>(kKeyBlock)) {}

  int64_t tasks() const { return params_.headCount * bands_; }
  int64_t work() const { return workOf(params_); }

  void run(Range tasks) {
    for (int64_t task = tasks.begin; task < tasks.end; ++task)
      attend(params_.heads[task / bands_], task % bands_ * kBand);
  }

 private:
  void attend(const AttentionHead& head, int64_t first) {
    if (&head != head_) gemms_.startHead(*(head_ = &head));
    first_ = first;
    count_ = min(kBand, params_.queries - first);
    vectors_ = ceilDiv(count_, kLanes);
    loadQueries();
    gemms_.startQueries(queries_, vectors_);

    Band largest, total, decay;
    for (int v = 0; v < kBandVectors; ++v) largest[v] = splat(-kInfinity), total[v] = decay[v] = Floats{};
    const int64_t keys = params_.isCausal ? min(params_.keys, first + count_) : params_.keys;
    for (int64_t key = 0; key < keys; key += kKeyBlock) {
      const int64_t count = min(kKeyBlock, keys - key);
      gemms_.score(key, count, scores_);
      for (int64_t v = 0; v < vectors_; ++v) {
        applyMask(key, count, v);
        Floats tops[kChains] = {largest[v], largest[v], largest[v], largest[v]};
        for (int64_t k = count; k % kChains != 0; ++k) scores_[k][v] = splat(-kInfinity);
        for (int64_t k = 0; k < count; k += kChains) {
          JITQUANT_UNROLL
          for (int i = 0; i < kChains; ++i) tops[i] = max(scores_[k + i][v], tops[i]);
        }
        const Floats now = max(max(tops[0], tops[1]), max(tops[2], tops[3])), reference = orZero(now);
        const Floats sum = gemms_.weigh(key, count, scores_, v, reference);
        decay[v] = probabilityOf(largest[v], reference);
        total[v] = fma(total[v], decay[v], sum);
        largest[v] = now;
      }
      gemms_.mix(key, count, scores_, decay, outputs_);
    }
    for (int64_t v = 0; v < vectors_; ++v) storeOutputs(v, normalizerOf(params_, total[v]));
  }

  int64_t queryAt(int64_t v, int64_t lane) const { return first_ + min(v * kLanes + lane, count_ - 1); }

  void loadQueries() {
    for (int64_t v = 0; v < vectors_; ++v) {
      for (int64_t start = 0; start < roundUp(params_.keyWidth, kKAlignment); start += kLanes) {
        Floats square[kLanes];
        const int64_t width = max(0, params_.keyWidth - start);
        JITQUANT_UNROLL
        for (int64_t lane = 0; lane < kLanes; ++lane) {
          const float* row =
              head_->queries + queryAt(v, lane) * params_.queryStride + min(start, params_.keyWidth);
          __builtin_prefetch(row + kBand * params_.queryStride, 0, 2);
          square[lane] = load(row, width) * params_.scale;
        }
        transpose(square);
        JITQUANT_UNROLL
        for (int64_t i = 0; i < kLanes; ++i) queries_[start + i][v] = square[i];
      }
    }
  }

  void applyTerm(int64_t term, int64_t key, int64_t count, int64_t v) {
    const ScoreTerm own = params_.terms[term];
    const void* data = head_->terms[term];
    const float fill = params_.fill;
    Band* scores = scores_;
    if (own.queryStride == 0) {
      for (int64_t k = 0; k < count; ++k)
        scores[k][v] = withTerm(own, fill, scores[k][v], splat(termAt(own, data, 0, key + k)));
      return;
    }
    for (int64_t k = 0; k < count; k += kLanes) {
      Floats square[kLanes];
      for (int64_t lane = 0; lane < kLanes; ++lane)
        square[lane] = termRow(own, data, queryAt(v, lane), key + k, count - k);
      transpose(square);
      for (int64_t i = 0; i < min(kLanes, count - k); ++i)
        scores[k + i][v] = withTerm(own, fill, scores[k + i][v], square[i]);
    }
  }

  void applyMask(int64_t key, int64_t count, int64_t v) {
    for (int64_t term = 0; term < params_.termCount; ++term) applyTerm(term, key, count, v);
    for (int64_t lead = first_ + v * kLanes - key, k = max(0, lead + 1); params_.isCausal && k < count; ++k)
      scores_[k][v] = laneNumbers() < static_cast<float>(k - lead) ? splat(-kInfinity) : scores_[k][v];
  }

  void storeOutputs(int64_t v, Floats normalizer) const {
    for (int64_t start = 0; start < params_.valueWidth; start += kLanes) {
      Floats square[kLanes];
      for (int64_t i = 0; i < kLanes; ++i)
        square[i] = outputs_[min(start + i, params_.valueWidth - 1)][v] * normalizer;
      transpose(square);
      for (int64_t lane = 0; lane < min(kLanes, count_ - v * kLanes); ++lane)
        store(head_->output + queryAt(v, lane) * params_.outputStride + start, square[lane],
              params_.valueWidth - start);
    }
  }

  const AttentionParams& params_;
  const int64_t bands_;
  Gemms gemms_;
  Band *queries_, *outputs_, *scores_;
  const AttentionHead* head_ = nullptr;
  int64_t first_ = 0, count_ = 0, vectors_ = 0;
};

struct AttentionSelector {
  static void select(const AttentionParams& params, auto visit) {
    if (params.usesInt8) return visit(Tag<BandAttentionKernel<Int8Gemms>>());
    if (params.queries > kLanes / 4) return visit(Tag<BandAttentionKernel<FloatGemms>>());
    visit(Tag<DecodeAttentionKernel>());
  }
};

}  // namespace
}  // namespace jitquant::runtime
