// The two products of attention, for a band of queries that lie across the lanes. Keys and values are then
// read where they are, and the softmax needs no sums across lanes.
#pragma once

#include "runtime/kernels/rows.h"

namespace jitquant::runtime {
namespace {

constexpr int kBandVectors = kRegisters == 32 ? 3 : 2;
constexpr int kBandRows = kRegisters == 32 ? 8 : 4;
constexpr int64_t kBand = kBandVectors * kLanes;
constexpr int64_t kKeyBlock = 64;

using Band = Floats[kBandVectors];

// results[r] = sum over k of scalars[r][k] * bands[k]. Strides count floats, or words of four bytes.
struct BandProduct {
  const float* scalars;
  int64_t rows, rowStride, depth, depthStride;
  const Band* bands;
  Band* results;  // with room for whole tiles of kBandRows
};

template <int Vectors>
[[gnu::noinline]] void multiplyFloats(const BandProduct product, bool accumulates) {
  for (int64_t first = 0; first < product.rows; first += kBandRows) {
    Floats sums[kBandRows][Vectors];
    const float* rows[kBandRows];
    JITQUANT_UNROLL
    for (int r = 0; r < kBandRows; ++r) {
      rows[r] = product.scalars + least(first + r, product.rows - 1) * product.rowStride;
      JITQUANT_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] = accumulates ? product.results[first + r][v] : Floats{};
    }
    for (int64_t k = 0, at = 0; k < product.depth; ++k, at += product.depthStride) {
      JITQUANT_UNROLL
      for (int r = 0; r < kBandRows; ++r) {
        JITQUANT_UNROLL
        for (int v = 0; v < Vectors; ++v)
          sums[r][v] = fma(splat(rows[r][at]), product.bands[k][v], sums[r][v]);
      }
    }
    JITQUANT_UNROLL
    for (int r = 0; r < kBandRows; ++r) {
      JITQUANT_UNROLL
      for (int v = 0; v < Vectors; ++v) product.results[first + r][v] = sums[r][v];
    }
  }
}

// The same on words of four bytes, with an even depth. The scalars have rows for whole tiles. `take` is given
// each row, vector and sum.
template <bool ScalarsAreLevels, typename Take>
[[gnu::noinline]] void multiplyWords(const BandProduct product, Take take) {
  constexpr int kRows = kBandRows / 2;
  for (int64_t first = 0; first < product.rows; first += kRows) {
    Ints sums[kRows][kBandVectors] = {};
    const float* words = product.scalars + first * product.rowStride;
    for (int64_t k = 0; k < product.depth; k += 2, words += 2 * product.depthStride) {
      JITQUANT_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Ints a = splatWord(words + r * product.rowStride),
                   b = splatWord(words + r * product.rowStride + product.depthStride);
        JITQUANT_UNROLL
        for (int v = 0; v < kBandVectors; ++v) {
          const Ints c = Ints(product.bands[k][v]), d = Ints(product.bands[k + 1][v]);
          sums[r][v] =
              ScalarsAreLevels ? dot(sums[r][v], forDot(a), c, forDot(b), d) : dot(sums[r][v], c, a, d, b);
        }
      }
    }
    JITQUANT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      JITQUANT_UNROLL
      for (int v = 0; v < kBandVectors; ++v) take(first + r, v, toFloats(sums[r][v]));
    }
  }
}

class FloatProducts {
 public:
  explicit FloatProducts(const AttentionJob& job) : job_(job) {}

  void takeHead(const Head& head) { head_ = &head; }

  void takeQueries(Band* queries, int64_t vectors) {
    queries_ = queries;
    vectors_ = vectors;
  }

  void score(int64_t key, int64_t count, Band* scores) const {
    multiply({head_->keys + key * job_.keyStride, count, job_.keyStride, job_.keyWidth, 1, queries_, scores},
             false);
  }

  // outputs = outputs * decay + the values times their weights
  void mix(int64_t key, int64_t count, Band* weights, const Band& decay, Band* outputs) const {
    for (int64_t i = 0; key > 0 && i < job_.valueWidth; ++i) {
      for (int64_t v = 0; v < vectors_; ++v) outputs[i][v] *= decay[v];
    }
    multiply({head_->values + key * job_.valueStride, job_.valueWidth, 1, count, job_.valueStride, weights,
              outputs},
             key > 0);
  }

 private:
  void multiply(const BandProduct& product, bool accumulates) const {
    withConstant<kBandVectors>(vectors_, [&](auto v) { multiplyFloats<v.value>(product, accumulates); });
  }

  const AttentionJob& job_;
  const Head* head_ = nullptr;
  const Band* queries_ = nullptr;
  int64_t vectors_ = 0;
};

// Each query, key and value has a range of its own, and so have a query's weights within a block of keys.
// Values and weights have 7 bits, so that four of their products fit 16 bits.
class Int8Products {
 public:
  explicit Int8Products(const AttentionJob& job)
      : job_(job),
        keyWords_(roundUp(job.keyWidth, most(kDepthStep, kLanes)) / 4),
        valueWords_(roundUp(job.valueWidth, most(kBandRows, kLanes))),
        keyCount_(roundUp(job.keys, kDepthStep)),
        keys_(keyCount_ * keyWords_),
        values_(keyCount_ / 4 * valueWords_),
        valueScales_(keyCount_),
        keyRanges_(keyCount_) {}

  void takeHead(const Head& head) {
    __builtin_memset(keys_.get(), 0, 4 * keyCount_ * keyWords_);
    __builtin_memset(values_.get(), 0, keyCount_ * valueWords_);
    for (int64_t key = 0; key < keyCount_; ++key) {
      keyRanges_.get()[key] = {};
      valueScales_.get()[key] = 0;
      if (key >= job_.keys) continue;
      keyRanges_.get()[key] =
          roundRow(head.keys + key * job_.keyStride,
                   reinterpret_cast<uint8_t*>(keys_.get() + key * keyWords_), job_.keyWidth);
      roundValue(head.values + key * job_.valueStride, key);
    }
  }

  // Packs them in place, with a step that leaves `dot` its room. The rows past their width are zeros.
  void takeQueries(Band* queries, int64_t) {
    queries_ = queries;
    const int64_t width = roundUp(job_.keyWidth, kDepthStep);
    for (int v = 0; v < kBandVectors; ++v) {
      Floats largest{}, poison{};
      for (int64_t k = 0; k < width; k += k % 4 == 0 ? 2 : 6) {
        const Floats a = queries[k][v], b = queries[k + 1][v], c = queries[k + 4][v], d = queries[k + 5][v];
        const Floats twice = abs(a) + abs(b) + abs(c) + abs(d) + abs(a + b + c + d);
        largest = max(twice, largest);
        poison = fma(twice, Floats{}, poison);
      }
      const Floats step = largest * (0.5F / 126) + __FLT_MIN__, steps = 1 / step;
      Ints sum{};
      for (int64_t k = 0; k < width; k += 4) {
        Words word{};
        for (int i = 0; i < 4; ++i) {
          const Ints level = toLevels(queries[k + i][v] * steps, splat(-127), splat(127));
          sum += level;
          word |= Words(level & 0xff) << (8 * i);
        }
        queries[k / 4][v] = Floats(word);
      }
      querySteps_[v] = step + poison;
      querySums_[v] = toFloats(sum);
    }
  }

  void score(int64_t key, int64_t count, Band* scores) const {
    const BandProduct product{keys_.get() + key * keyWords_,
                              count,
                              keyWords_,
                              roundUp(job_.keyWidth, kDepthStep) / 4,
                              1,
                              queries_,
                              nullptr};
    multiplyWords<true>(
        product, [this, scores, ranges = keyRanges_.get() + key](int64_t row, int v, Floats sum) {
          scores[row][v] = fma(splat(kLevelOffset - ranges[row].zeroPoint), querySums_[v], sum) *
                           ranges[row].scale * querySteps_[v];
        });
  }

  void mix(int64_t key, int64_t count, Band* weights, const Band& decay, Band* outputs) const {
    const int64_t padded = roundUp(count, kDepthStep);
    const float* scales = valueScales_.get() + key;
    float poison = sumOver(scales, count, [](Floats x, int64_t) { return x * 0; });
    Band step;
    for (int v = 0; v < kBandVectors; ++v) {
      for (int64_t k = count; k < padded; ++k) weights[k][v] = Floats{};
      Floats largest{}, other{};
      for (int64_t k = 0; k < padded; k += 2) {
        largest = max(weights[k][v] *= scales[k], largest);
        other = max(weights[k + 1][v] *= scales[k + 1], other);
      }
      step[v] = max(largest, other) * (1.F / 127) + __FLT_MIN__ + poison;
      const Floats steps = 1 / step[v];
      for (int64_t k = 0; k < padded; k += 4) {
        const auto level = [&](int i) { return Words(nearest(weights[k + i][v] * steps)) << (8 * i); };
        weights[k / 4][v] = Floats(level(0) | level(1) | level(2) | level(3));
      }
    }
    const BandProduct product{
        values_.get() + key / 4 * valueWords_, job_.valueWidth, 1, padded / 4, valueWords_, weights, nullptr};
    multiplyWords<false>(product, [&](int64_t row, int v, Floats sum) {
      outputs[row][v] = key > 0 ? fma(sum, step[v], outputs[row][v] * decay[v]) : sum * step[v];
    });
  }

 private:
  // A word holds one column of four values.
  void roundValue(const float* value, int64_t key) {
    Floats largest{}, poison{};
    forVectors(job_.valueWidth, [&](int64_t start, int64_t count) {
      largest = max(abs(load(value + start, count)), largest);
      poison = fma(load(value + start, count), Floats{}, poison);
    });
    const float scale = largestOf(largest) * (1.F / 63) + __FLT_MIN__;
    valueScales_.get()[key] = scale + sumOf(poison);
    float* words = values_.get() + key / 4 * valueWords_;
    forVectors(job_.valueWidth, [&, steps = 1 / scale](int64_t start, int64_t count) {
      const Words bytes = Words(toLevels(load(value + start, count) * steps, splat(-63), splat(63)) & 0xff);
      storeInts(words + start, loadInts(words + start) | Ints(bytes << static_cast<int>(key % 4 * 8)));
    });
  }

  const AttentionJob& job_;
  const int64_t keyWords_, valueWords_, keyCount_;
  Scratch<float> keys_, values_, valueScales_;
  Scratch<RowRange> keyRanges_;
  const Band* queries_ = nullptr;
  Band querySteps_, querySums_;
};

}  // namespace
}  // namespace jitquant::runtime
