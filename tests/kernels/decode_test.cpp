#include "runtime/operators/buffer.h"
#include "support.h"

namespace jitquant::runtime {
namespace {

struct DecodeStep {
  explicit DecodeStep(Dice& dice) : groups(dice.between(1, 3)) {
    params.groupSize = dice.between(1, 5);
    AttentionParams& attention = params.attention;
    attention = AttentionParams{.headCount = groups * params.groupSize,
                                .queries = dice.among({1, 1, 2, 8}),
                                .keys = dice.between(1, dice.oneIn(4) ? 3 * kDecodeChunk : 70),
                                .keyWidth = dice.oneIn(2) ? 64 : dice.between(1, 70),
                                .valueWidth = dice.oneIn(2) ? 80 : dice.between(1, 70),
                                .termCount = 1,
                                .isCausal = dice.oneIn(5),
                                .scale = 0.5F};
    attention.queryStride = attention.keyStride = params.pastKeyStride = attention.keyWidth;
    attention.outputStride = attention.valueStride = params.pastValueStride = attention.valueWidth;
    attention.terms[0] = {Masking::Add, false, attention.keys, 1};
    params.pastLength = dice.oneIn(3) ? 0 : dice.between(0, attention.keys);
    params.bypassesCaches = attention.keyWidth == 64 && attention.valueWidth == 80 && dice.oneIn(2);
    queries = dice.reals(attention.headCount * attention.queries * attention.keyWidth);
    keys = dice.reals(groups * attention.keys * attention.keyWidth);
    values = dice.reals(groups * attention.keys * attention.valueWidth);
    mask = dice.reals(attention.queries * attention.keys, -4, 4);
  }

  // The new cache starts with only its last rows, and must end like the old one.
  Floats run(const Kernels& kernels, int64_t threads) {
    AttentionParams& attention = params.attention;
    const int64_t keyFloats = attention.keys * attention.keyWidth,
                  valueFloats = attention.keys * attention.valueWidth;
    const Buffer keyBuffer(keys.size() * sizeof(float)), valueBuffer(values.size() * sizeof(float));
    float *newKeys = static_cast<float*>(keyBuffer.get()),
          *newValues = static_cast<float*>(valueBuffer.get());
    for (int64_t i = 0; i < std::ssize(keys); ++i)
      newKeys[i] = i % keyFloats < params.pastLength * attention.keyWidth ? NAN : keys[i];
    for (int64_t i = 0; i < std::ssize(values); ++i)
      newValues[i] = i % valueFloats < params.pastLength * attention.valueWidth ? NAN : values[i];

    const int64_t rows = attention.headCount * attention.queries,
                  chunks = ceilDiv(attention.keys, kDecodeChunk);
    Floats output(rows * attention.valueWidth), partials(rows * chunks * (2 + attention.valueWidth));
    std::vector<AttentionHead> heads;
    std::vector<PastHead> past;
    for (int64_t head = 0; head < attention.headCount; ++head) {
      const int64_t group = head / params.groupSize;
      heads.push_back({&queries[head * attention.queries * attention.keyWidth],
                       newKeys + group * keyFloats,
                       newValues + group * valueFloats,
                       &output[head * attention.queries * attention.valueWidth],
                       {mask.data()}});
      past.push_back({&keys[group * keyFloats], &values[group * valueFloats]});
    }
    attention.heads = heads.data(), params.past = past.data(), params.partials = partials.data();
    runKernel(kernels.decode, params, threadsOf(threads));
    if (chunks > 1) runKernel(kernels.mergeChunks, params, threadsOf(threads));
    EXPECT_TRUE(std::equal(keys.begin(), keys.end(), newKeys) &&
                std::equal(values.begin(), values.end(), newValues));
    return output;
  }

  Doubles reference() const {
    const AttentionParams& attention = params.attention;
    Doubles output;
    for (int64_t row = 0; row < attention.headCount * attention.queries; ++row) {
      const int64_t query = row % attention.queries,
                    first = row / attention.queries / params.groupSize * attention.keys;
      const float* own = &queries[row * attention.keyWidth];
      Doubles sums(attention.valueWidth);
      double total = 0;
      for (int64_t key = 0; key < attention.keys && !(attention.isCausal && key > query); ++key) {
        const double product =
            std::inner_product(own, own + attention.keyWidth, &keys[(first + key) * attention.keyWidth], 0.0);
        const double weight = std::exp(attention.scale * product + mask[query * attention.keys + key]);
        total += weight;
        for (int64_t i = 0; i < attention.valueWidth; ++i)
          sums[i] += weight * values[(first + key) * attention.valueWidth + i];
      }
      for (const double sum : sums) output.push_back(sum / total);
    }
    return output;
  }

  int64_t groups;
  DecodeParams params;
  Floats queries, keys, values, mask;
};

TEST(Decode, AttendsWhileItCopiesTheCache) {
  onEveryIsa(60, [](const Kernels& kernels, Dice& dice) {
    DecodeStep step(dice);
    const Floats got = step.run(kernels, 1);
    expectNear(step.reference(), got, 2e-5);
    step.params.pastLength = 0;
    EXPECT_EQ(got, step.run(kernels, 3));
  });
}

}  // namespace
}  // namespace jitquant::runtime
