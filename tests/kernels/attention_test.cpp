#include <cfloat>

#include "support.h"

namespace jitquant::runtime {
namespace {

struct Attention {
  Attention(Dice& dice, bool usesInt8) {
    params = AttentionParams{.headCount = dice.between(1, 3),
                             .queries = dice.oneIn(3) ? dice.between(1, 4) : dice.between(5, 110),
                             .keys = dice.between(1, dice.oneIn(4) ? 400 : 100),
                             .keyWidth = dice.oneIn(2) ? 64 : dice.between(1, 70),
                             .valueWidth = dice.oneIn(2) ? 64 : dice.between(1, 70),
                             .usesInt8 = usesInt8,
                             .fill = -30};
    params.queryStride = params.keyStride = params.keyWidth;
    params.valueStride = params.outputStride = params.valueWidth;
    params.scale = 3 / std::sqrt(static_cast<float>(params.keyWidth));
    term().masking = dice.any<Masking>();
    params.maskedRowsGiveZeros = term().masking == Masking::Fused;
    term().queryStride = dice.among({0, params.keys}), term().keyStride = 1;
    term().isBool = term().masking == Masking::Fill || (term().masking == Masking::Fused && dice.oneIn(2));
    hasMask = dice.oneIn(2);
    params.isCausal = !hasMask && dice.oneIn(2);
    queries = dice.weights(params.headCount * params.queries * params.keyWidth);
    keys = dice.reals(params.headCount * params.keys * params.keyWidth);
    values = dice.weights(params.headCount * params.keys * params.valueWidth);
    terms = dice.reals(params.queries * params.keys);
    for (const float value : terms) flags.push_back(value > 0);
  }

  ScoreTerm& term() { return params.terms[0]; }

  Floats run(const Kernels& kernels, int64_t threads) {
    Floats output(params.headCount * params.queries * params.valueWidth);
    const void* mask = !hasMask ? nullptr : term().isBool ? static_cast<void*>(flags.data()) : terms.data();
    std::vector<AttentionHead> heads;
    for (int64_t h = 0; h < params.headCount; ++h)
      heads.push_back({&queries[h * params.queries * params.keyWidth],
                       &keys[h * params.keys * params.keyWidth],
                       &values[h * params.keys * params.valueWidth],
                       &output[h * params.queries * params.valueWidth],
                       {mask}});
    params.heads = heads.data();
    params.termCount = hasMask;
    runKernel(kernels.attention, params, threadsOf(threads));
    return output;
  }

  double score(int64_t row, int64_t key) {
    const int64_t query = row % params.queries, at = query * term().queryStride + key;
    const float* own = &queries[row * params.keyWidth];
    const double product =
        params.scale * std::inner_product(own, own + params.keyWidth,
                                          &keys[(row / params.queries * params.keys + key) * params.keyWidth],
                                          0.0);
    if (!hasMask) return params.isCausal && key > query ? -INFINITY : product;
    if (term().masking == Masking::Fill) return flags[at] ? params.fill : product;
    return !term().isBool ? product + terms[at] : flags[at] ? product : -INFINITY;
  }

  Doubles reference() {
    Doubles output;
    for (int64_t row = 0; row < params.headCount * params.queries; ++row) {
      Doubles sums(params.valueWidth);
      double total = 0;
      for (int64_t key = 0; key < params.keys; ++key) {
        const double weight = std::exp(score(row, key));
        total += weight;
        for (int64_t i = 0; i < params.valueWidth; ++i)
          sums[i] += weight * values[(row / params.queries * params.keys + key) * params.valueWidth + i];
      }
      for (const double sum : sums) output.push_back(total > 0 ? sum / total : 0);
    }
    return output;
  }

  AttentionParams params;
  bool hasMask;
  Floats queries, keys, values, terms;
  std::vector<uint8_t> flags;
};

TEST(Attention, InFloatAndInInt8) {
  onEveryIsa(120, [](const Kernels& kernels, Dice& dice) {
    Attention attention(dice, dice.oneIn(2));
    const Floats got = attention.run(kernels, 1);
    expectNear(attention.reference(), got, attention.params.usesInt8 ? 0.05 : 2e-4);
    EXPECT_EQ(got, attention.run(kernels, 3));
  });
}

TEST(Attention, GivesTheSameBitsOnAmx) {
  expectAmxLikeVnni(40,
                    [](const Kernels& kernels, Dice& dice) { return Attention(dice, true).run(kernels, 1); });
}

// A projection's bias can be far larger than what it is added to.
TEST(Attention, InInt8LosesNothingToOffsets) {
  onEveryIsa(30, [](const Kernels& kernels, Dice& dice) {
    Attention attention(dice, true);
    attention.hasMask &= attention.term().masking != Masking::Fill;
    const Floats keyOffsets = dice.reals(attention.params.keyWidth, -40, 40),
                 valueOffsets = dice.reals(attention.params.valueWidth, -40, 40);
    for (size_t i = 0; i < attention.keys.size(); ++i) attention.keys[i] += keyOffsets[i % keyOffsets.size()];
    for (size_t i = 0; i < attention.values.size(); ++i)
      attention.values[i] += valueOffsets[i % valueOffsets.size()];
    expectNear(attention.reference(), attention.run(kernels, 1), 0.06);
  });
}

TEST(Attention, TakesTheLowestFloatAsAMask) {
  onEveryIsa(30, [](const Kernels& kernels, Dice& dice) {
    Attention attention(dice, dice.oneIn(2));
    attention.hasMask = true, attention.params.isCausal = false;
    attention.term().masking = Masking::Add, attention.term().isBool = false;
    // Each query sees the last key, and at times none of the first blocks.
    const int64_t keys = attention.params.keys, hidden = dice.between(0, keys - 1);
    for (int64_t i = 0; i < std::ssize(attention.terms); ++i)
      attention.terms[i] = i % keys < hidden || (i % keys < keys - 1 && attention.flags[i]) ? -FLT_MAX : 0;
    expectNear(attention.reference(), attention.run(kernels, 1), attention.params.usesInt8 ? 0.05 : 2e-4);
  });
}

TEST(Attention, KeepsNanInItsQuery) {
  onEveryIsa(30, [](const Kernels& kernels, Dice& dice) {
    Attention attention(dice, dice.oneIn(2));
    attention.hasMask = false;
    const Floats clean = attention.run(kernels, 1);
    attention.queries[0] = NAN;
    const Floats got = attention.run(kernels, 1);
    for (int64_t i = 0; i < std::ssize(got); ++i)
      ASSERT_TRUE(i < attention.params.valueWidth ? std::isnan(got[i]) : got[i] == clean[i]) << "at " << i;
  });
}

TEST(Rope, TurnsPairsOfHalves) {
  onEveryIsa(30, [](const Kernels& kernels, Dice& dice) {
    const int64_t half = dice.between(1, 50), width = 2 * half;
    const Floats x = dice.reals(width), cosines = dice.reals(width), sines = dice.reals(width);
    Floats got(width);
    Doubles want;
    for (int64_t i = 0; i < width; ++i)
      want.push_back(x[i] * cosines[i] + (i < half ? -x[i + half] : x[i - half]) * sines[i]);
    const RopeRow row{x.data(), cosines.data(), sines.data(), got.data()};
    runKernel(kernels.rope, {&row, 1, width}, threadsOf(1));
    expectNear(want, got, 1e-6);
  });
}

}  // namespace
}  // namespace jitquant::runtime
