// Attention with both GEMMs in int8.
//
// Scores are kept as powers of two, and each takes in the logarithm of its value's scale. The largest of a
// block of keys then becomes a probability of 127, so one pass gives the quantized operand of the second
// GEMM. The softmax's denominator adds up the probabilities before they are rounded.
#pragma once

#include "runtime/kernels/attention_operands.h"
#include "runtime/kernels/common/quantize_rows.h"
#include "runtime/microkernels/band.h"

namespace jitquant::runtime {
namespace {

// 127 * 2^x, from a minimax fit that is good to 0.2%.
inline Floats scaledExp2(Floats x) {
  return powerOfTwo(
      x, [](Floats f) { return polynomial(f, 127 * 1.00172476F, 127 * 0.65763628F, 127 * 0.33718944F); });
}

template <typename Gemm>
class Int8AttentionKernel {
 public:
  Int8AttentionKernel(const AttentionParams& params, int64_t, Workspace& workspace)
      : params_(params),
        keys_(params, workspace),
        values_(params, workspace),
        queries_(workspace.take<Band>(keys_.stride)),
        scores_(workspace.take<Band>(kBlocksAtOnce * max(kKeyBlock, values_.width))),
        probabilities_(workspace.take<Band>(kBlocksAtOnce * kKeyBlock / 4)),
        outputs_(workspace.take<Band>(params.valueWidth)) {}

  int64_t tasks() const { return QueryBand::tasksOf(params_); }
  int64_t work() const { return workOf(params_) / 2; }

  void run(Range tasks) const {
    [[maybe_unused]] const typename Gemm::Scope scope;
    const float *keys = nullptr, *values = nullptr;
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      const QueryBand band(params_, task);
      if (band.head.keys != keys) keys_.quantize(keys = band.head.keys);
      if (band.head.values != values) values_.quantize(values = band.head.values);
      attend(band);
    }
  }

 private:
  // AMX takes 280 ns to wake from a pause as long as a block's softmax. More blocks than this overflow L1.
  static constexpr int kBlocksAtOnce = 2;

  // Of one vector of queries. The outputs and the total are in units of 2^reference.
  struct State {
    QueryQParams qparams;
    Floats centreScore;  // what centring took from each score
    Floats base =
        splat(-kInfinity);  // with biases or masks, the largest score so far, which exponents are relative to
    Floats reference = splat(-kInfinity), total = {};
    Floats weights[kBlocksAtOnce] = {};  // of the blocks whose products are not yet in the outputs
  };

  void attend(const QueryBand& band) const {
    band.load(queries_);
    State states[kBandVectors];
    for (int64_t v = 0; v < band.vectors; ++v) {
      // The softmax ignores what all scores share, unless some are replaced.
      states[v].centreScore = Floats{};
      const bool fills =
          params_.termCount > 0 && params_.terms[params_.termCount - 1].masking == Masking::Fill;
      for (int64_t i = 0; fills && i < params_.keyWidth; ++i)
        states[v].centreScore += queries_[i][v] * keys_.centre[i];
      states[v].qparams = quantizeQueries(queries_, v, params_.keyWidth, keys_.stride / 4);
    }
    __builtin_memset(outputs_, 0, params_.valueWidth * sizeof(Band));
    for (int64_t key = 0; key < band.keys; key += kBlocksAtOnce * kKeyBlock)
      withConstant<kBlocksAtOnce>(ceilDiv(band.keys - key, kKeyBlock),
                                  [&](auto blocks) { attendTo<blocks.value>(band, key, states); });
    for (int64_t v = 0; v < band.vectors; ++v) {
      const Floats normalizer = normalizerOf(params_, states[v].total),
                   seesAKey = states[v].total == 0 ? Floats{} : splat(1);
      band.store(v, [&](int64_t i) { return fma(outputs_[i][v], normalizer, seesAKey * values_.centre[i]); });
    }
  }

  // Some keys, and the buffers for their scores, which later hold their products with the values.
  struct KeyBlock {
    int64_t index, key, size;
    Band *scores, *probabilities;
  };

  template <int Blocks>
  void attendTo(const QueryBand& band, int64_t first, State* states) const {
    const int64_t width = params_.valueWidth;
    KeyBlock blocks[Blocks];
    for (int64_t i = 0, key = first; i < Blocks; ++i, key += kKeyBlock) {
      const KeyBlock& block =
          blocks[i] = {i, key, min(kKeyBlock, band.keys - key), scores_ + i * max(kKeyBlock, values_.width),
                       probabilities_ + i * kKeyBlock / 4};
      Gemm::template multiply<true>(BandOperands<kBandVectors>{keys_.bytes + key * keys_.stride, block.size,
                                                               keys_.stride, params_.keyWidth, queries_,
                                                               band.vectors, block.scores});
    }
    for (const KeyBlock& block : blocks) {
      const bool isFinite =
          sumOver(keys_.scales + block.key, block.size, [](Floats x, int64_t) { return x * 0; }) == 0;
      for (int64_t v = 0; v < band.vectors; ++v) {
        const Floats largest = band.masks(block.key, block.size, v) || !isFinite
                                   ? maskedExponents(band, block, v, states[v])
                                   : exponents(block, v, states[v].qparams);
        addBlock(block, v, largest, quantizeProbabilities(block, v, orZero(largest)), states[v]);
      }
    }
    for (const KeyBlock& block : blocks) {
      Gemm::template multiply<false>(
          BandOperands<kBandVectors>{values_.bytes + block.key * values_.width, width, kKeyBlock, block.size,
                                     block.probabilities, band.vectors, block.scores});
    }
    for (int64_t v = 0; v < band.vectors; ++v) {
      Floats weights[Blocks];
      const Band* products[Blocks];
      JITQUANT_UNROLL
      for (int j = 0; j < Blocks; ++j) weights[j] = states[v].weights[j], products[j] = blocks[j].scores;
      Band* outputs = outputs_;
#pragma GCC unroll 2
      for (int64_t i = 0; i < width; ++i) {
        Floats sum = outputs[i][v];
        JITQUANT_UNROLL
        for (int j = 0; j < Blocks; ++j) sum = fma(toFloats(Ints(products[j][i][v])), weights[j], sum);
        outputs[i][v] = sum;
      }
    }
  }

  // These two turn accumulators into exponents, and return the largest.

  [[gnu::noinline]] Floats exponents(const KeyBlock& block, int64_t v, const QueryQParams& qparams) const {
    const Floats scale = qparams.scale * kLog2OfE, shift = qparams.shift * kLog2OfE;
    return forKeys(block, v,
                   [=, scales = keys_.scales + block.key, logs = values_.logScales + block.key](Floats score,
                                                                                                int64_t k) {
                     return fma(fma(toFloats(Ints(score)), scale, shift), splat(scales[k]), splat(logs[k]));
                   });
  }

  // A score of NaN makes the total NaN.
  Floats maskedExponents(const QueryBand& band, const KeyBlock& block, int64_t v, State& state) const {
    const auto [index, key, size, scores, probabilities] = block;
    const Floats scale = state.qparams.scale, shift = state.qparams.shift, centre = state.centreScore;
    const float* scales = keys_.scales + key;
    for (int64_t k = 0; k < size; ++k)
      scores[k][v] = fma(fma(toFloats(Ints(scores[k][v])), scale, shift), splat(scales[k]), centre);
    band.mask(scores, key, size, v);
    Floats total = state.total;
    const Floats top = forKeys(
        block, v, [&](Floats score, int64_t) { return total = score == score ? total : score, score; });
    state.total = total;
    // A mask may hold the lowest float, beside which the logarithms would be lost.
    if (params_.termCount > 0) {
      const Floats base = max(top, state.base);
      state.reference =
          base > state.base ? fma(state.base - base, splat(kLog2OfE), state.reference) : state.reference;
      state.base = base;
    }
    return forKeys(block, v,
                   [base = orZero(state.base), logs = values_.logScales + key](Floats score, int64_t k) {
                     return fma(score - base, splat(kLog2OfE), splat(logs[k]));
                   });
  }

  template <typename ExponentOf>
  static Floats forKeys(const KeyBlock& block, int64_t v, ExponentOf exponentOf) {
    const auto [index, key, size, scores, probabilities] = block;
    Floats tops[kChains];
    JITQUANT_UNROLL
    for (Floats& top : tops) top = splat(-kInfinity);
    int64_t k = 0;
    for (; k + kChains <= size; k += kChains) {
      JITQUANT_UNROLL
      for (int i = 0; i < kChains; ++i)
        tops[i] = max(scores[k + i][v] = exponentOf(scores[k + i][v], k + i), tops[i]);
    }
    for (; k < size; ++k) tops[0] = max(scores[k][v] = exponentOf(scores[k][v], k), tops[0]);
    return max(max(tops[0], tops[1]), max(tops[2], tops[3]));
  }

  // Returns the block's share of the softmax's denominator.
  [[gnu::noinline]] Floats quantizeProbabilities(const KeyBlock& block, int64_t v, Floats origin) const {
    const auto [index, key, size, scores, probabilities] = block;
    const float* inverses = values_.inverseScales + key;
    for (int64_t k = size; k % 4 != 0; ++k) scores[k][v] = splat(-kInfinity);
    Floats sums[2] = {};
    for (int64_t k = 0; k < size; k += 4) {
      Ints four[4];
      JITQUANT_UNROLL
      for (int i = 0; i < 4; ++i) {
        // The bound keeps clear of subnormal numbers, which are slow.
        const Floats probability = scaledExp2(max(scores[k + i][v] - origin, splat(-80)));
        sums[i % 2] = fma(probability, splat(inverses[k + i]), sums[i % 2]);
        four[i] = nearest(probability);
      }
      probabilities[k / 4][v] = Floats(toWords(four));
    }
    for (int64_t word = ceilDiv(size, 4); word < kKeyBlock / 4; ++word) probabilities[word][v] = Floats{};
    return sums[0] + sums[1];
  }

  // The block's probabilities are in units of 2^origin. The reference moves only when it is far behind, since
  // that costs a pass over the outputs.
  void addBlock(const KeyBlock& block, int64_t v, Floats origin, Floats sum, State& state) const {
    const auto powerOf = [](Floats x) { return x > -60 ? exp2(max(x, splat(-60))) : Floats{}; };
    const auto moves = origin > state.reference + 16;
    if (largestOf(moves ? splat(1) : Floats{}) > 0) {
      const Floats decay = moves ? powerOf(state.reference - origin) : splat(1);
      for (int64_t i = 0; block.key > 0 && i < params_.valueWidth; ++i) outputs_[i][v] *= decay;
      for (Floats& weight : state.weights) weight *= decay;
      state.total *= decay, state.reference = moves ? origin : state.reference;
    }
    state.weights[block.index] = powerOf(origin - state.reference);
    state.total = fma(sum, state.weights[block.index], fma(state.qparams.scale, Floats{}, state.total));
  }

  const AttentionParams& params_;
  const QuantizedKeys keys_;
  const QuantizedValues values_;
  Band *queries_, *scores_, *probabilities_, *outputs_;
};

}  // namespace
}  // namespace jitquant::runtime
