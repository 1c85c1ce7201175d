// The two products of attention, for a band of queries that lie across the lanes. Keys and values are then
// read where they are, and the softmax needs no sums across lanes.
#pragma once

#include "runtime/kernels/activations.h"
#include "runtime/kernels/rows.h"

namespace jitquant::runtime {
namespace {

constexpr int kBandVectors = kRegisters == 32 ? 3 : 2;
constexpr int kBandRows = kRegisters == 32 ? 8 : 4;
constexpr int64_t kBand = kBandVectors * kLanes;
constexpr int64_t kKeyBlock = 64;

using Band = Floats[kBandVectors];

// A weight too small to matter becomes zero, as sums of subnormal numbers are slow.
template <bool IsRough = false>
inline Floats weightOf(Floats score, Floats largest) {
  const Floats power = (score - largest) * kLog2OfE;
  return power < -60 ? Floats{} : IsRough ? roughExp2(power) : exp2(power);
}

// results[r] = sum over k of scalars[r][k] * bands[k]. Strides count floats, or words of four bytes.
struct BandProduct {
  const float* scalars;
  int64_t rows, rowStride, depth, depthStride;
  const Band* bands;
  Band* results;  // with room for whole tiles of kBandRows
};

template <int Vectors>
[[gnu::noinline]] void multiplyBands(const BandProduct product, bool accumulates) {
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
template <bool ScalarsAreLevels, int Vectors, typename Take>
[[gnu::noinline]] void multiplyWords(const BandProduct product, Take take) {
  constexpr int kRows = kDotsOnce ? kBandRows : kBandRows / 2;
  for (int64_t first = 0; first < product.rows; first += kRows) {
    Ints sums[kRows][Vectors] = {};
    const float* words = product.scalars + first * product.rowStride;
    for (int64_t k = 0; k < product.depth; k += kDotsOnce ? 1 : 2) {
      JITQUANT_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const float* word = words + r * product.rowStride + k * product.depthStride;
        JITQUANT_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const Ints a = splatWord(word), c = Ints(product.bands[k][v]);
          if constexpr (kDotsOnce && Vectors > 0) {
            sums[r][v] = ScalarsAreLevels ? dot(sums[r][v], forDot(a), c) : dot(sums[r][v], c, a);
          } else {
            const Ints b = splatWord(word + product.depthStride), d = Ints(product.bands[k + 1][v]);
            sums[r][v] =
                ScalarsAreLevels ? dot(sums[r][v], forDot(a), c, forDot(b), d) : dot(sums[r][v], c, a, d, b);
          }
        }
      }
    }
    JITQUANT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      JITQUANT_UNROLL
      for (int v = 0; v < Vectors; ++v) take(first + r, v, sums[r][v]);
    }
  }
}

// Lane i is the largest magnitude in row i, or NaN if that row has a value that is not finite.
inline Floats magnitudesOf(const float* first, int64_t stride, int64_t rows, int64_t width) {
  const auto larger = [](Ints a, Ints b) { return a > b ? a : b; };  // as ints, NaN is above all numbers
  Floats square[kLanes];
  for (int64_t i = 0; i < kLanes; ++i) {
    Ints largest{};
    forVectors(i < rows ? width : 0, [&](int64_t start, int64_t count) {
      __builtin_prefetch(first + (i + kLanes) * stride + start);
      largest = larger(Ints(abs(load(first + i * stride + start, count))), largest);
    });
    square[i] = Floats(largest);
  }
  JITQUANT_UNROLL
  for (int half = kLanes / 2; half > 0; half /= 2) {
    JITQUANT_UNROLL
    for (int i = 0; i < half; ++i)
      square[i] = Floats(
          larger(Ints(zipLow(square[i], square[i + half])), Ints(zipHigh(square[i], square[i + half]))));
  }
  return fma(square[0], Floats{}, square[0]);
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

  // Replaces the scores of one vector of queries by their weights, and returns the sum of those.
  static Floats weigh(int64_t, int64_t count, Band* scores, int64_t v, Floats largest) {
    Floats sum{};
    for (int64_t k = 0; k < count; ++k) sum += scores[k][v] = weightOf(scores[k][v], largest);
    return sum;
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
    withConstant<kBandVectors>(vectors_, [&](auto v) { multiplyBands<v.value>(product, accumulates); });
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
        keyWords_(roundUp(job.keyWidth, most(kKAlignment, kLanes)) / 4),
        valueWords_(roundUp(job.valueWidth, most(kBandRows, kLanes))),
        keyCount_(roundUp(job.keys, most(kKAlignment, kLanes))),
        keys_(keyCount_ * keyWords_),
        values_(keyCount_ / 4 * valueWords_),
        valueScales_(keyCount_),
        keyScales_(keyCount_) {
    __builtin_memset(keys_.get(), 0, 4 * keyCount_ * keyWords_);
    __builtin_memset(values_.get(), 0, keyCount_ * valueWords_);
  }

  void takeHead(const Head& head) {
    for (int64_t key = 0; key < keyCount_; key += kLanes) {
      const int64_t count = least(kLanes, job_.keys - key), first = least(key, job_.keys - 1);
      roundKeys(head.keys + first * job_.keyStride, key, count);
      roundValues(head.values + first * job_.valueStride, key, count);
    }
  }

  // Packs them in place, with a step that leaves `dot` its room. The rows past their width are zeros.
  void takeQueries(Band* queries, int64_t vectors) {
    queries_ = queries;
    vectors_ = vectors;
    const int64_t width = roundUp(job_.keyWidth, kKAlignment);
    for (int v = 0; v < vectors; ++v) {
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
      queryShifts_[v] = toFloats(sum * (kLevelOffset - kKeyZero)) * querySteps_[v];
    }
  }

  void score(int64_t key, int64_t count, Band* scores) const {
    const BandProduct product{keys_.get() + key * keyWords_,
                              count,
                              keyWords_,
                              roundUp(job_.keyWidth, kKAlignment) / 4,
                              1,
                              queries_,
                              nullptr};
    withConstant<kBandVectors>(vectors_, [&](auto vectors) {
      multiplyWords<true, vectors.value>(
          product, [this, scores, scales = keyScales_.get() + key](int64_t row, int v, Ints sum) {
            scores[row][v] = fma(toFloats(sum), querySteps_[v], queryShifts_[v]) * scales[row];
          });
    });
  }

  // The weights take in the scales of their values, and are packed in place.
  Floats weigh(int64_t key, int64_t count, Band* scores, int64_t v, Floats largest) {
    const int64_t padded = roundUp(count, kKAlignment);
    const float* scales = valueScales_.get() + key;
    for (int64_t k = count; k < padded; ++k) scores[k][v] = splat(-kInfinity);
    Floats sums[2] = {}, tops[2] = {};
    for (int64_t k = 0; k < padded; k += 2) {
      JITQUANT_UNROLL
      for (int i = 0; i < 2; ++i) {
        const Floats weight = weightOf<true>(scores[k + i][v], largest);
        sums[i] += weight;
        tops[i] = max(scores[k + i][v] = weight * scales[k + i], tops[i]);
      }
    }
    const float poison = sumOver(scales, count, [](Floats x, int64_t) { return x * 0; });
    weightSteps_[v] = max(tops[0], tops[1]) * (1.F / 127) + __FLT_MIN__ + poison;
    const Floats steps = 1 / weightSteps_[v];
    for (int64_t k = 0; k < padded; k += 4) {
      const auto level = [&](int i) { return Words(nearest(scores[k + i][v] * steps)) << (8 * i); };
      scores[k / 4][v] = Floats(level(0) | level(1) | level(2) | level(3));
    }
    return sums[0] + sums[1];
  }

  void mix(int64_t key, int64_t count, Band* weights, const Band& decay, Band* outputs) const {
    if (key == 0) __builtin_memset(outputs, 0, roundUp(job_.valueWidth, kBandRows) * sizeof(Band));
    const BandProduct product{values_.get() + key / 4 * valueWords_,
                              job_.valueWidth,
                              1,
                              roundUp(count, kKAlignment) / 4,
                              valueWords_,
                              weights,
                              nullptr};
    withConstant<kBandVectors>(vectors_, [&](auto vectors) {
      multiplyWords<false, vectors.value>(product, [this, outputs, &decay](int64_t row, int v, Ints sum) {
        outputs[row][v] = fma(toFloats(sum), weightSteps_[v], outputs[row][v] * decay[v]);
      });
    });
  }

 private:
  static constexpr int kKeyZero = 128;

  void roundKeys(const float* rows, int64_t key, int64_t count) {
    const Floats scales =
                     magnitudesOf(rows, job_.keyStride, count, job_.keyWidth) * (1.F / 127) + __FLT_MIN__,
                 steps = 1 / scales;
    store(keyScales_.get() + key, scales);
    for (int64_t i = 0; i < count; ++i) {
      const float* row = rows + i * job_.keyStride;
      auto* levels = reinterpret_cast<uint8_t*>(keys_.get() + (key + i) * keyWords_);
      forVectors(job_.keyWidth, [=, step = splat(steps[i])](int64_t start, int64_t lanes) {
        store(levels + start, toLevels(fma(load(row + start, lanes), step, splat(kKeyZero))));
      });
    }
  }

  // A word holds one column of four values.
  void roundValues(const float* rows, int64_t key, int64_t count) {
    const int64_t stride = job_.valueStride;
    const Floats scales = magnitudesOf(rows, stride, count, job_.valueWidth) * (1.F / 63) + __FLT_MIN__,
                 steps = 1 / scales;
    store(valueScales_.get() + key, scales);
    for (int64_t first = 0; first < count; first += 4) {
      float* words = values_.get() + (key + first) / 4 * valueWords_;
      forVectors(job_.valueWidth, [=](int64_t start, int64_t lanes) {
        Words word{};
        JITQUANT_UNROLL
        for (int i = 0; i < 4; ++i) {
          const int64_t row = least(first + i, count - 1);  // past the last key, the weights are zeros
          word |=
              Words(toLevels(load(rows + row * stride + start, lanes) * steps[row], splat(-63), splat(63)) &
                    0xff)
              << (8 * i);
        }
        storeInts(words + start, Ints(word));
      });
    }
  }

  const AttentionJob& job_;
  const int64_t keyWords_, valueWords_, keyCount_;
  Scratch<float> keys_, values_, valueScales_, keyScales_;
  const Band* queries_ = nullptr;
  int64_t vectors_ = 0;
  Band querySteps_, queryShifts_, weightSteps_;
};

}  // namespace
}  // namespace jitquant::runtime
