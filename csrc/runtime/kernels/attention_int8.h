// The two GEMMs of attention in int8.
#pragma once

#include "runtime/kernels/attention_gemms.h"

namespace jitquant::runtime {
namespace {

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

// Each query, key and value has a range of its own, and so have a query's weights within a block of keys.
// Values and weights have 7 bits, so that four of their products fit 16 bits.
class Int8Gemms {
 public:
  Int8Gemms(const AttentionParams& params, Workspace& workspace)
      : params_(params),
        keyWords_(roundUp(params.keyWidth, max(kKAlignment, kLanes)) / 4),
        valueWords_(roundUp(params.valueWidth, max(kBandRows, kLanes))),
        keyCount_(roundUp(params.keys, max(kKAlignment, kLanes))),
        keys_(workspace.take<float>(keyCount_ * keyWords_)),
        values_(workspace.take<float>(keyCount_ / 4 * valueWords_)),
        valueScales_(workspace.take<float>(keyCount_)),
        keyScales_(workspace.take<float>(keyCount_)) {}

  void startHead(const AttentionHead& head) {
    __builtin_memset(keys_, 0, 4 * keyCount_ * keyWords_);
    __builtin_memset(values_, 0, keyCount_ * valueWords_);
    for (int64_t key = 0; key < keyCount_; key += kLanes) {
      const int64_t count = min(kLanes, params_.keys - key), first = min(key, params_.keys - 1);
      quantizeKeys(head.keys + first * params_.keyStride, key, count);
      quantizeValues(head.values + first * params_.valueStride, key, count);
    }
  }

  // Packs them in place, with a step that leaves `dot` its room. The rows past their width are zeros.
  void startQueries(Band* queries, int64_t vectors) {
    queries_ = queries;
    vectors_ = vectors;
    const int64_t width = roundUp(params_.keyWidth, kKAlignment);
    for (int v = 0; v < vectors; ++v) {
      Floats largest{}, nanIfNotFinite{};
      for (int64_t k = 0; k < width; k += k % 4 == 0 ? 2 : 6) {
        const Floats a = queries[k][v], b = queries[k + 1][v], c = queries[k + 4][v], d = queries[k + 5][v];
        const Floats twice = abs(a) + abs(b) + abs(c) + abs(d) + abs(a + b + c + d);
        largest = max(twice, largest);
        nanIfNotFinite = fma(twice, Floats{}, nanIfNotFinite);
      }
      const Floats step = largest * (0.5F / 126) + __FLT_MIN__, steps = 1 / step;
      Ints sum{};
      for (int64_t k = 0; k < width; k += 4) {
        Words word{};
        for (int i = 0; i < 4; ++i) {
          const Ints quantized = toQuantized(queries[k + i][v] * steps, splat(-127), splat(127));
          sum += quantized;
          word |= Words(quantized & 0xff) << (8 * i);
        }
        queries[k / 4][v] = Floats(word);
      }
      queryScales_[v] = step + nanIfNotFinite;
      queryShifts_[v] = toFloats(sum * (kActivationOffset - kKeyZero)) * queryScales_[v];
    }
  }

  void score(int64_t key, int64_t count, Band* scores) const {
    const BandGemm gemm{keys_ + key * keyWords_,
                        count,
                        keyWords_,
                        roundUp(params_.keyWidth, kKAlignment) / 4,
                        1,
                        queries_,
                        nullptr};
    withConstant<kBandVectors>(vectors_, [&](auto vectors) {
      multiplyWords<true, vectors.value>(
          gemm, [this, scores, scales = keyScales_ + key](int64_t row, int v, Ints sum) {
            scores[row][v] = fma(toFloats(sum), queryScales_[v], queryShifts_[v]) * scales[row];
          });
    });
  }

  // The weights take in the scales of their values, and are packed in place.
  Floats weigh(int64_t key, int64_t count, Band* scores, int64_t v, Floats largest) {
    const int64_t padded = roundUp(count, kKAlignment);
    const float* scales = valueScales_ + key;
    for (int64_t k = count; k < padded; ++k) scores[k][v] = splat(-kInfinity);
    Floats sums[2] = {}, tops[2] = {};
    for (int64_t k = 0; k < padded; k += 2) {
      JITQUANT_UNROLL
      for (int i = 0; i < 2; ++i) {
        const Floats weight = probabilityOf<true>(scores[k + i][v], largest);
        sums[i] += weight;
        tops[i] = max(scores[k + i][v] = weight * scales[k + i], tops[i]);
      }
    }
    const float nanIfNotFinite = sumOver(scales, count, [](Floats x, int64_t) { return x * 0; });
    probabilityScales_[v] = max(tops[0], tops[1]) * (1.F / 127) + __FLT_MIN__ + nanIfNotFinite;
    const Floats steps = 1 / probabilityScales_[v];
    for (int64_t k = 0; k < padded; k += 4) {
      const auto quantized = [&](int i) { return Words(nearest(scores[k + i][v] * steps)) << (8 * i); };
      scores[k / 4][v] = Floats(quantized(0) | quantized(1) | quantized(2) | quantized(3));
    }
    return sums[0] + sums[1];
  }

  void mix(int64_t key, int64_t count, Band* weights, const Band& decay, Band* outputs) const {
    if (key == 0) __builtin_memset(outputs, 0, roundUp(params_.valueWidth, kBandRows) * sizeof(Band));
    const BandGemm gemm{values_ + key / 4 * valueWords_,
                        params_.valueWidth,
                        1,
                        roundUp(count, kKAlignment) / 4,
                        valueWords_,
                        weights,
                        nullptr};
    withConstant<kBandVectors>(vectors_, [&](auto vectors) {
      multiplyWords<false, vectors.value>(gemm, [this, outputs, &decay](int64_t row, int v, Ints sum) {
        outputs[row][v] = fma(toFloats(sum), probabilityScales_[v], outputs[row][v] * decay[v]);
      });
    });
  }

 private:
  static constexpr int kKeyZero = 128;

  void quantizeKeys(const float* rows, int64_t key, int64_t count) {
    const Floats scales = magnitudesOf(rows, params_.keyStride, count, params_.keyWidth) * (1.F / 127) +
                          __FLT_MIN__,
                 steps = 1 / scales;
    store(keyScales_ + key, scales);
    for (int64_t i = 0; i < count; ++i) {
      const float* row = rows + i * params_.keyStride;
      auto* quantized = reinterpret_cast<uint8_t*>(keys_ + (key + i) * keyWords_);
      forVectors(params_.keyWidth, [=, step = splat(steps[i])](int64_t start, int64_t lanes) {
        store(quantized + start, toQuantized(fma(load(row + start, lanes), step, splat(kKeyZero))));
      });
    }
  }

  // A word holds one column of four values.
  void quantizeValues(const float* rows, int64_t key, int64_t count) {
    const int64_t stride = params_.valueStride;
    const Floats scales = magnitudesOf(rows, stride, count, params_.valueWidth) * (1.F / 63) + __FLT_MIN__,
                 steps = 1 / scales;
    store(valueScales_ + key, scales);
    for (int64_t first = 0; first < count; first += 4) {
      float* words = values_ + (key + first) / 4 * valueWords_;
      forVectors(params_.valueWidth, [=](int64_t start, int64_t lanes) {
        Words word{};
        JITQUANT_UNROLL
        for (int i = 0; i < 4; ++i) {
          const int64_t row = min(first + i, count - 1);  // past the last key, the weights are zeros
          word |= Words(toQuantized(load(rows + row * stride + start, lanes) * steps[row], splat(-63),
                                    splat(63)) &
                        0xff)
                  << (8 * i);
        }
        storeInts(words + start, Ints(word));
      });
    }
  }

  const AttentionParams& params_;
  const int64_t keyWords_, valueWords_, keyCount_;
  float *keys_, *values_, *valueScales_, *keyScales_;
  const Band* queries_ = nullptr;
  int64_t vectors_ = 0;
  Band queryScales_, queryShifts_, probabilityScales_;
};

}  // namespace
}  // namespace jitquant::runtime
