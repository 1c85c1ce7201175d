#include "support.h"

namespace jitquant::runtime {
namespace {

struct Attention {
  Attention(Dice& dice, bool roundsProducts) {
    job = {.headCount = dice.between(1, 3),
           .queries = dice.oneIn(3) ? dice.between(1, 4) : dice.between(5, 110),
           .keys = dice.between(1, dice.oneIn(4) ? 400 : 100),
           .keyWidth = dice.oneIn(2) ? 64 : dice.between(1, 70),
           .valueWidth = dice.oneIn(2) ? 64 : dice.between(1, 70),
           .masking = dice.any<Masking>(),
           .roundsProducts = roundsProducts,
           .fill = -30};
    job.queryStride = job.keyStride = job.keyWidth;
    job.valueStride = job.outputStride = job.valueWidth;
    job.scale = 3 / std::sqrt(static_cast<float>(job.keyWidth));
    job.maskQueryStride = dice.among({0, job.keys}), job.maskKeyStride = 1;
    job.maskIsBool = job.masking == Masking::Fill || (job.masking == Masking::Fused && dice.oneIn(2));
    hasMask = dice.oneIn(2);
    job.isCausal = !hasMask && dice.oneIn(2);
    queries = dice.weights(job.headCount * job.queries * job.keyWidth);
    keys = dice.reals(job.headCount * job.keys * job.keyWidth);
    values = dice.weights(job.headCount * job.keys * job.valueWidth);
    terms = dice.reals(job.queries * job.keys);
    for (const float term : terms) flags.push_back(term > 0);
  }

  Floats run(const Kernels& kernels, int64_t threads) {
    Floats output(job.headCount * job.queries * job.valueWidth);
    const void* mask = !hasMask ? nullptr : job.maskIsBool ? static_cast<void*>(flags.data()) : terms.data();
    std::vector<Head> heads;
    for (int64_t h = 0; h < job.headCount; ++h)
      heads.push_back({&queries[h * job.queries * job.keyWidth], &keys[h * job.keys * job.keyWidth],
                       &values[h * job.keys * job.valueWidth], mask,
                       &output[h * job.queries * job.valueWidth]});
    job.heads = heads.data();
    kernels.attention(job, threadsOf(threads));
    return output;
  }

  double score(int64_t row, int64_t key) const {
    const int64_t query = row % job.queries, at = query * job.maskQueryStride + key;
    const float* own = &queries[row * job.keyWidth];
    const double product =
        job.scale * std::inner_product(own, own + job.keyWidth,
                                       &keys[(row / job.queries * job.keys + key) * job.keyWidth], 0.0);
    if (!hasMask) return job.isCausal && key > query ? -INFINITY : product;
    if (job.masking == Masking::Fill) return flags[at] ? job.fill : product;
    return !job.maskIsBool ? product + terms[at] : flags[at] ? product : -INFINITY;
  }

  Doubles reference() const {
    Doubles output;
    for (int64_t row = 0; row < job.headCount * job.queries; ++row) {
      Doubles sums(job.valueWidth);
      double total = 0;
      for (int64_t key = 0; key < job.keys; ++key) {
        const double weight = std::exp(score(row, key));
        total += weight;
        for (int64_t i = 0; i < job.valueWidth; ++i)
          sums[i] += weight * values[(row / job.queries * job.keys + key) * job.valueWidth + i];
      }
      for (const double sum : sums) output.push_back(total > 0 ? sum / total : 0);
    }
    return output;
  }

  AttentionJob job;
  bool hasMask;
  Floats queries, keys, values, terms;
  std::vector<uint8_t> flags;
};

TEST(Attention, InFloatAndInInt8) {
  onEveryPath(120, [](const Kernels& kernels, Dice& dice) {
    Attention attention(dice, dice.oneIn(2));
    const Floats got = attention.run(kernels, 1);
    expectNear(attention.reference(), got, attention.job.roundsProducts ? 0.05 : 2e-4);
    EXPECT_EQ(got, attention.run(kernels, 3));
  });
}

TEST(Attention, KeepsNanInItsQuery) {
  onEveryPath(30, [](const Kernels& kernels, Dice& dice) {
    Attention attention(dice, dice.oneIn(2));
    attention.hasMask = false;
    const Floats clean = attention.run(kernels, 1);
    attention.queries[0] = NAN;
    const Floats got = attention.run(kernels, 1);
    for (int64_t i = 0; i < std::ssize(got); ++i)
      ASSERT_TRUE(i < attention.job.valueWidth ? std::isnan(got[i]) : got[i] == clean[i]) << "at " << i;
  });
}

TEST(Rotation, TurnsPairsOfHalves) {
  onEveryPath(30, [](const Kernels& kernels, Dice& dice) {
    const int64_t half = dice.between(1, 50), width = 2 * half;
    const Floats x = dice.reals(width), cosines = dice.reals(width), sines = dice.reals(width);
    Floats got(width);
    Doubles want;
    for (int64_t i = 0; i < width; ++i)
      want.push_back(x[i] * cosines[i] + (i < half ? -x[i + half] : x[i - half]) * sines[i]);
    const RotationRow row{x.data(), cosines.data(), sines.data(), got.data()};
    kernels.rotate(&row, 1, width);
    expectNear(want, got, 1e-6);
  });
}

}  // namespace
}  // namespace jitquant::runtime
