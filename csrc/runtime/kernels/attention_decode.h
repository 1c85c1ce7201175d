// Attention for a few queries, as in a step of a decoder. They would leave a band nearly empty, so here the
// keys lie across the lanes.
#pragma once

#include "runtime/kernels/attention_scores.h"

namespace jitquant::runtime {
namespace {

class DecodeAttentionKernel {
 public:
  DecodeAttentionKernel(const AttentionParams& params, int64_t, Workspace& workspace)
      : params_(params), probabilities_(workspace.take<float>(roundUp(params.keys, kLanes))) {}

  int64_t tasks() const { return params_.headCount * params_.queries; }
  int64_t work() const { return workOf(params_); }

  void run(Range tasks) const {
    for (int64_t task = tasks.begin; task < tasks.end; ++task)
      attend(params_.heads[task / params_.queries], task % params_.queries);
  }

 private:
  void attend(const AttentionHead& head, int64_t query) const {
    const AttentionParams& params = params_;
    float* probabilities = probabilities_;
    const int64_t keys = params.isCausal ? min(params.keys, query + 1) : params.keys;
    const float* row = head.queries + query * params.queryStride;
    Floats largest = splat(-kInfinity), total{};
    for (int64_t key = 0; key < keys; key += kLanes) {
      Floats square[kLanes] = {}, scores{};
      forVectors(params.keyWidth, [&](int64_t start, int64_t count) {
        const Floats part = load(row + start, count);
        JITQUANT_UNROLL
        for (int i = 0; i < kLanes; ++i)
          square[i] = fma(part, load(head.keys + min(key + i, keys - 1) * params.keyStride + start, count),
                          square[i]);
      });
      transpose(square);
      for (const Floats& terms : square) scores += terms;
      scores *= params.scale;
      for (int64_t i = 0; i < params.termCount; ++i)
        scores = withTerm(params.terms[i], params.fill, scores,
                          termRow(params.terms[i], head.terms[i], query, key, keys - key));
      scores = laneNumbers() < static_cast<float>(keys - key) ? scores : splat(-kInfinity);
      store(probabilities + key, scores);
      largest = max(scores, largest);
    }
    largest = orZero(splat(largestOf(largest)));
    for (int64_t key = 0; key < keys; key += kLanes) {
      const Floats probability = probabilityOf(load(probabilities + key), largest);
      store(probabilities + key, probability);
      total += probability;
    }
    const Floats normalizer = normalizerOf(params, splat(sumOf(total)));
    constexpr int kVectors = 4;
    for (int64_t start = 0; start < params.valueWidth; start += kVectors * kLanes) {
      Floats accumulators[kVectors] = {};
      const int64_t left = params.valueWidth - start;
      for (int64_t key = 0; key < keys; ++key) {
        JITQUANT_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          if (v * kLanes < left)
            accumulators[v] =
                fma(splat(probabilities[key]),
                    load(head.values + key * params.valueStride + start + v * kLanes, left - v * kLanes),
                    accumulators[v]);
        }
      }
      for (int v = 0; v < kVectors && v * kLanes < left; ++v)
        store(head.output + query * params.outputStride + start + v * kLanes, accumulators[v] * normalizer,
              left - v * kLanes);
    }
  }

  const AttentionParams& params_;
  float* probabilities_;
};

}  // namespace
}  // namespace jitquant::runtime
