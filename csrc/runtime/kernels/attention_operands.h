// Quantizes the queries, keys and values of int8 attention. Each has a scale of its own (per-token).
#pragma once

#include "runtime/kernels/attention_band.h"
#include "runtime/kernels/common/functions.h"
#include "runtime/kernels/common/quantize_rows.h"

namespace jitquant::runtime {
namespace {

// A channel whose mean is large beside its spread, as from a projection's bias, would take most of each row's
// range. Such a channel's centre is its mean, and that of any other is 0. So a few wild rows, such as masked
// ones, move no centre.
inline void findCentre(const float* first, int64_t stride, int64_t rows, int64_t width, float* centre) {
  for (int64_t start = 0; start < width;) {
    withConstant<4>(max(1, (width - start) / kLanes), [&](auto vectors) {
      const int64_t lanes = vectors.value > 1 ? kLanes : width - start;
      Floats sums[vectors.value] = {}, squares[vectors.value] = {};
      for (int64_t row = 0; row < rows; ++row) {
        JITQUANT_UNROLL
        for (int v = 0; v < vectors.value; ++v) {
          const float* own = first + row * stride + start + v * kLanes;
          __builtin_prefetch(own + 12 * stride);
          const Floats x = load(own, lanes);
          sums[v] += x, squares[v] = fma(x, x, squares[v]);
        }
      }
      JITQUANT_UNROLL
      for (int v = 0; v < vectors.value; ++v, start += kLanes) {
        const Floats mean = sums[v] / static_cast<float>(rows);
        store(centre + start, 2 * mean * sums[v] > squares[v] ? mean : Floats{}, lanes);
      }
    });
  }
}

// Lane i is the largest distance of row i from `centre`, or NaN if that row has a value that is not finite.
inline Floats magnitudesOf(const float* first, int64_t stride, int64_t rows, int64_t width,
                           const float* centre) {
  Floats square[kLanes];
  for (int64_t i = 0; i < kLanes; ++i) {
    Floats largest{};
    forVectors(i < rows ? width : 0, [&](int64_t start, int64_t count) {
      largest = largerMagnitude(abs(load(first + i * stride + start, count) - load(centre + start, count)),
                                largest);
    });
    square[i] = largest;
  }
  const Floats magnitudes = reduceEach(square, largerMagnitude);
  return fma(magnitudes, Floats{}, magnitudes);
}

// The centred keys of one head, as uint8 [key][stride] with a zero point of 128.
class QuantizedKeys {
 public:
  static constexpr int kZeroPoint = 128;

  QuantizedKeys(const AttentionParams& params, Workspace& workspace)
      : stride(roundUp(params.keyWidth, kCacheLine)),
        bytes(workspace.take<uint8_t>(roundUp(params.keys, kKeyBlock) * stride)),
        scales(workspace.take<float>(roundUp(params.keys, kKeyBlock))),
        centre(workspace.take<float>(params.keyWidth)),
        params_(params) {}

  [[gnu::noinline]] void quantize(const float* keys) const {
    const int64_t width = params_.keyWidth, step = params_.keyStride;
    findCentre(keys, step, params_.keys, width, centre);
    for (int64_t key = 0; key < params_.keys; key += kLanes) {
      const int64_t count = min(kLanes, params_.keys - key);
      const Floats own = magnitudesOf(keys + key * step, step, count, width, centre) * (1.F / 127) +
                         __FLT_MIN__,
                   inverses = 1 / own;
      store(scales + key, own);
      for (int64_t i = 0; i < count; ++i) {
        forVectors(width, [row = keys + (key + i) * step, to = bytes + (key + i) * stride, centre = centre,
                           inverse = splat(inverses[i])](int64_t start, int64_t lanes) {
          store(to + start, toQuantized(fma(load(row + start, lanes) - load(centre + start, lanes), inverse,
                                            splat(kZeroPoint))));
        });
      }
    }
  }

  const int64_t stride;
  uint8_t* const bytes;
  float *const scales, *const centre;

 private:
  const AttentionParams& params_;
};

// The centred values of one head, as int8 [block of keys][element][key]. They have 7 bits, as the
// probabilities do, so that four of their products fit 16 bits.
class QuantizedValues {
 public:
  QuantizedValues(const AttentionParams& params, Workspace& workspace)
      : width(roundUp(params.valueWidth, 16)),
        bytes(workspace.take<uint8_t>(roundUp(params.keys, kKeyBlock) * width)),
        logScales(workspace.take<float>(roundUp(params.keys, kKeyBlock))),
        inverseScales(workspace.take<float>(roundUp(params.keys, kKeyBlock))),
        centre(workspace.take<float>(params.valueWidth)),
        params_(params) {}

  [[gnu::noinline]] void quantize(const float* values) const {
    // The softmax adds the logarithm of a scale to the score, and a much smaller one would drown in that sum.
    constexpr float kMinScale = 1e-12F;
    const int64_t step = params_.valueStride, keys = params_.keys;
    findCentre(values, step, keys, params_.valueWidth, centre);
    for (int64_t key = 0; key < roundUp(keys, kKeyBlock); key += kLanes) {
      const Floats scales =
          magnitudesOf(values + min(key, keys - 1) * step, step, keys - key, params_.valueWidth, centre) *
              (1.F / 63) +
          kMinScale;
      store(inverseScales + key, 1 / scales);
      store(logScales + key, log(scales) * kLog2OfE);
    }
    for (int64_t key = 0; key < keys; key += 4 * kLanes) {
      forVectors(params_.valueWidth, [&](int64_t start, int64_t lanes) {
        const Floats middle = load(centre + start, lanes);
        Floats square[kLanes] = {};
        for (int64_t word = 0; word < kLanes && key + 4 * word < keys; ++word) {
          Ints four[4];
          JITQUANT_UNROLL
          for (int i = 0; i < 4; ++i) {
            const int64_t row =
                min(key + 4 * word + i, keys - 1);  // past the last key, the probabilities are zeros
            four[i] = toQuantized(
                fma(load(values + row * step + start, lanes) - middle, splat(inverseScales[row]), splat(64)),
                splat(1), splat(127));
          }
          // Adding 64 to each byte and flipping its top bit takes 64 off it.
          square[word] = Floats((Words(toWords(four)) + 0x40404040) ^ 0x80808080);
        }
        transpose(square);
        uint8_t* to = bytes + (key / kKeyBlock * width + start) * kKeyBlock + key % kKeyBlock;
        JITQUANT_UNROLL
        for (int i = 0; i < kLanes; ++i) storeInts(to + i * kKeyBlock, Ints(square[i]));
      });
    }
  }

  const int64_t width;
  uint8_t* const bytes;
  float *const logScales, *const inverseScales, *const centre;

 private:
  const AttentionParams& params_;
};

// An accumulator of one query and a key stands for (accumulator * scale + shift) * the key's scale.
struct QueryQParams {
  Floats scale, shift;
};

// Packs one vector of queries in place, to words of four int8 elements, with a scale that leaves `dot` its
// room. The words up to `words` are zeros.
inline QueryQParams quantizeQueries(Band* queries, int64_t v, int64_t keyWidth, int64_t words) {
  const int64_t width = roundUp(keyWidth, kKAlignment);
  Floats largest{}, nanIfNotFinite{};
  for (int64_t k = 0; k < width; k += k % 4 == 0 ? 2 : 6) {
    const Floats a = queries[k][v], b = queries[k + 1][v], c = queries[k + 4][v], d = queries[k + 5][v];
    const Floats twice = abs(a) + abs(b) + abs(c) + abs(d) + abs(a + b + c + d);
    largest = max(twice, largest);
    nanIfNotFinite = fma(twice, Floats{}, nanIfNotFinite);
  }
  const Floats scale = largest * (0.5F / 126) + __FLT_MIN__, inverse = 1 / scale;
  Ints sum{};
  for (int64_t k = 0; k < width; k += 4) {
    Ints four[4];
    JITQUANT_UNROLL
    for (int i = 0; i < 4; ++i) sum += four[i] = toQuantized(fma(queries[k + i][v], inverse, splat(128)));
    queries[k / 4][v] = Floats(Words(toWords(four)) ^ 0x80808080);
  }
  for (int64_t k = width / 4; k < words; ++k) queries[k][v] = Floats{};
  sum -= static_cast<int32_t>(128 * width);
  return {scale + nanIfNotFinite, toFloats(sum * (kActivationOffset - QuantizedKeys::kZeroPoint)) * scale};
}

}  // namespace
}  // namespace jitquant::runtime
