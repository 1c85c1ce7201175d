// softmax(q @ k.T * scale + mask) @ v, one block of keys at a time, so that the scores never leave the cache.
#pragma once

#include "runtime/kernels/attention_products.h"

namespace jitquant::runtime {
namespace {

constexpr int64_t kMostSingleQueries = kLanes / 4;

inline float maskAt(const AttentionJob& job, const Head& head, int64_t query, int64_t key) {
  const int64_t at = query * job.maskQueryStride + key * job.maskKeyStride;
  return job.maskIsBool ? static_cast<const uint8_t*>(head.mask)[at]
                        : static_cast<const float*>(head.mask)[at];
}

// The mask of one query for some keys.
inline Floats maskRow(const AttentionJob& job, const Head& head, int64_t query, int64_t key, int64_t count) {
  const int64_t at = query * job.maskQueryStride + key * job.maskKeyStride;
  if (job.maskKeyStride == 1)
    return job.maskIsBool ? load(static_cast<const uint8_t*>(head.mask) + at, count)
                          : load(static_cast<const float*>(head.mask) + at, count);
  Floats row{};
  for (int64_t i = 0; i < least(count, kLanes); ++i) row[i] = maskAt(job, head, query, key + i);
  return row;
}

inline Floats masked(const AttentionJob& job, Floats scores, Floats mask) {
  if (job.masking == Masking::Fill) return mask != 0 ? splat(job.fill) : scores;
  if (job.masking == Masking::Fused && job.maskIsBool) return mask != 0 ? scores : splat(-kInfinity);
  return scores + mask;
}

inline Floats orZero(Floats largest) {
  return largest == -kInfinity ? Floats{} : largest;
}

inline Floats normalizerOf(const AttentionJob& job, Floats total) {
  return job.masking == Masking::Fused ? (total == 0 ? Floats{} : 1 / total) : 1 / total;
}

template <typename Products>
class BandAttention {
 public:
  explicit BandAttention(const AttentionJob& job)
      : job_(job),
        products_(job),
        queries_(roundUp(job.keyWidth, 16)),
        outputs_(roundUp(job.valueWidth, 16)) {}

  void run(const Head& head, int64_t first) {
    if (&head != head_) products_.takeHead(*(head_ = &head));
    first_ = first;
    count_ = least(kBand, job_.queries - first);
    vectors_ = ceilDiv(count_, kLanes);
    loadQueries();
    products_.takeQueries(queries_.get(), vectors_);

    Band largest, total, decay;
    for (int v = 0; v < kBandVectors; ++v) largest[v] = splat(-kInfinity), total[v] = decay[v] = Floats{};
    const int64_t keys = job_.isCausal ? least(job_.keys, first + count_) : job_.keys;
    for (int64_t key = 0; key < keys; key += kKeyBlock) {
      const int64_t count = least(kKeyBlock, keys - key);
      products_.score(key, count, scores_);
      for (int64_t v = 0; v < vectors_; ++v) {
        applyMask(key, count, v);
        Floats tops[kChains] = {largest[v], largest[v], largest[v], largest[v]};
        for (int64_t k = count; k % kChains != 0; ++k) scores_[k][v] = splat(-kInfinity);
        for (int64_t k = 0; k < count; k += kChains) {
          JITQUANT_UNROLL
          for (int i = 0; i < kChains; ++i) tops[i] = max(scores_[k + i][v], tops[i]);
        }
        const Floats now = max(max(tops[0], tops[1]), max(tops[2], tops[3])), reference = orZero(now);
        const Floats sum = products_.weigh(key, count, scores_, v, reference);
        decay[v] = weightOf(largest[v], reference);
        total[v] = fma(total[v], decay[v], sum);
        largest[v] = now;
      }
      products_.mix(key, count, scores_, decay, outputs_.get());
    }
    for (int64_t v = 0; v < vectors_; ++v) storeOutputs(v, normalizerOf(job_, total[v]));
  }

 private:
  int64_t queryAt(int64_t v, int64_t lane) const { return first_ + least(v * kLanes + lane, count_ - 1); }

  void loadQueries() {
    for (int64_t v = 0; v < vectors_; ++v) {
      for (int64_t start = 0; start < roundUp(job_.keyWidth, kKAlignment); start += kLanes) {
        Floats square[kLanes];
        const int64_t width = most(0, job_.keyWidth - start);
        JITQUANT_UNROLL
        for (int64_t lane = 0; lane < kLanes; ++lane) {
          const float* row =
              head_->queries + queryAt(v, lane) * job_.queryStride + least(start, job_.keyWidth);
          __builtin_prefetch(row + kBand * job_.queryStride, 0, 2);
          square[lane] = load(row, width) * job_.scale;
        }
        transpose(square);
        JITQUANT_UNROLL
        for (int64_t i = 0; i < kLanes; ++i) queries_.get()[start + i][v] = square[i];
      }
    }
  }

  void applyMask(int64_t key, int64_t count, int64_t v) {
    if (head_->mask && job_.maskQueryStride == 0) {
      for (int64_t k = 0; k < count; ++k)
        scores_[k][v] = masked(job_, scores_[k][v], splat(maskAt(job_, *head_, 0, key + k)));
    } else if (head_->mask) {
      for (int64_t k = 0; k < count; k += kLanes) {
        Floats square[kLanes];
        for (int64_t lane = 0; lane < kLanes; ++lane)
          square[lane] = maskRow(job_, *head_, queryAt(v, lane), key + k, count - k);
        transpose(square);
        for (int64_t i = 0; i < least(kLanes, count - k); ++i)
          scores_[k + i][v] = masked(job_, scores_[k + i][v], square[i]);
      }
    }
    for (int64_t lead = first_ + v * kLanes - key, k = most(0, lead + 1); job_.isCausal && k < count; ++k)
      scores_[k][v] = laneNumbers() < static_cast<float>(k - lead) ? splat(-kInfinity) : scores_[k][v];
  }

  void storeOutputs(int64_t v, Floats normalizer) const {
    for (int64_t start = 0; start < job_.valueWidth; start += kLanes) {
      Floats square[kLanes];
      for (int64_t i = 0; i < kLanes; ++i)
        square[i] = outputs_.get()[least(start + i, job_.valueWidth - 1)][v] * normalizer;
      transpose(square);
      for (int64_t lane = 0; lane < least(kLanes, count_ - v * kLanes); ++lane)
        store(head_->output + queryAt(v, lane) * job_.outputStride + start, square[lane],
              job_.valueWidth - start);
    }
  }

  const AttentionJob& job_;
  Products products_;
  Scratch<Band> queries_, outputs_;
  Band scores_[kKeyBlock];
  const Head* head_ = nullptr;
  int64_t first_ = 0, count_ = 0, vectors_ = 0;
};

// One query, as in a step of a decoder, would leave a band nearly empty. Here the keys lie across the lanes.
inline void attendOnce(const AttentionJob& job, const Head& head, int64_t query, float* weights) {
  const int64_t keys = job.isCausal ? least(job.keys, query + 1) : job.keys;
  const float* row = head.queries + query * job.queryStride;
  Floats largest = splat(-kInfinity), total{};
  for (int64_t key = 0; key < keys; key += kLanes) {
    Floats square[kLanes] = {}, scores{};
    forVectors(job.keyWidth, [&](int64_t start, int64_t count) {
      const Floats part = load(row + start, count);
      JITQUANT_UNROLL
      for (int i = 0; i < kLanes; ++i)
        square[i] =
            fma(part, load(head.keys + least(key + i, keys - 1) * job.keyStride + start, count), square[i]);
    });
    transpose(square);
    for (const Floats& terms : square) scores += terms;
    scores *= job.scale;
    if (head.mask) scores = masked(job, scores, maskRow(job, head, query, key, keys - key));
    scores = laneNumbers() < static_cast<float>(keys - key) ? scores : splat(-kInfinity);
    store(weights + key, scores);
    largest = max(scores, largest);
  }
  largest = orZero(splat(largestOf(largest)));
  for (int64_t key = 0; key < keys; key += kLanes) {
    const Floats weight = weightOf(load(weights + key), largest);
    store(weights + key, weight);
    total += weight;
  }
  const Floats normalizer = normalizerOf(job, splat(sumOf(total)));
  constexpr int kVectors = 4;
  for (int64_t start = 0; start < job.valueWidth; start += kVectors * kLanes) {
    Floats sums[kVectors] = {};
    const int64_t left = job.valueWidth - start;
    for (int64_t key = 0; key < keys; ++key) {
      JITQUANT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (v * kLanes < left)
          sums[v] =
              fma(splat(weights[key]),
                  load(head.values + key * job.valueStride + start + v * kLanes, left - v * kLanes), sums[v]);
      }
    }
    for (int v = 0; v < kVectors && v * kLanes < left; ++v)
      store(head.output + query * job.outputStride + start + v * kLanes, sums[v] * normalizer,
            left - v * kLanes);
  }
}

template <typename Products>
void attendInBands(const AttentionJob& job, int64_t work, const Threads& threads) {
  const int64_t bands = ceilDiv(job.queries, kBand);
  share(job.headCount * bands, work, threads, [&](int64_t begin, int64_t end) {
    BandAttention<Products> band(job);
    for (int64_t task = begin; task < end; ++task) band.run(job.heads[task / bands], task % bands * kBand);
  });
}

// There is at least one key.
inline void attention(const AttentionJob& job, const Threads& threads) {
  const int64_t work =
      job.headCount * (job.queries + 3) * job.keys * (job.keyWidth + job.valueWidth + 20) / kLanes;
  if (job.roundsProducts) return attendInBands<Int8Products>(job, work, threads);
  if (job.queries > kMostSingleQueries) return attendInBands<FloatProducts>(job, work, threads);
  share(job.headCount * job.queries, work, threads, [&](int64_t begin, int64_t end) {
    const Scratch<float> weights(roundUp(job.keys, kLanes));
    for (int64_t task = begin; task < end; ++task)
      attendOnce(job, job.heads[task / job.queries], task % job.queries, weights.get());
  });
}

}  // namespace
}  // namespace jitquant::runtime
