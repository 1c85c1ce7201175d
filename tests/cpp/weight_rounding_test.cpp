#include "quant/weight_rounding.h"

#include "quant/error_feedback.h"
#include "support.h"

namespace jitquant::testing {
namespace {

TEST(WeightRounding, CancelsErrorsOverTheTapsAndLeaves16BitAccumulatorsTheirRoom) {
  at::manual_seed(0);
  for (int trial = 0; trial < 200; ++trial) {
    const int64_t taps = 2 + trial % 24, channels = 1 + trial % 9, k = taps * channels;
    const at::Tensor tensor = at::randn({k});
    const float* weights = tensor.const_data_ptr<float>();
    std::vector<uint8_t> packed(runtime::packedBytes(1, k, runtime::WeightType::Int8));
    float scale, sum;
    roundMatrix(weights, 1, k, taps, runtime::WeightType::Int8, {packed.data(), &scale, &sum});
    std::vector<double> errors(channels), positive(k), negative(k);
    for (int64_t i = 0; i < k; ++i) {
      const int quantized = static_cast<int8_t>(packed[runtime::packedOffset(0, i, k)]);
      errors[i % channels] += quantized - weights[i] / scale;
      (quantized > 0 ? positive : negative)[i / 8 * 8 + i % 4 / 2 * 2] += std::abs(quantized);
    }
    for (const double error : errors) EXPECT_LE(std::abs(error), 1.5);
    EXPECT_LE(std::max(std::ranges::max(positive), std::ranges::max(negative)), 128);
  }
}

// Images whose channels all follow one signal, which changes slowly along the width alone.
at::Tensor stripes(int64_t channels) {
  const at::Tensor signal = at::avg_pool2d(at::randn({4, 1, 40, 47}), {1, 8}, {1, 1});
  return signal * at::linspace(1, 2, channels).view({-1, 1, 1}) + 0.01 * at::randn({4, channels, 40, 40}) + 1;
}

TEST(Covariance, FindsTheMomentsOfEachBlockAndTheCorrelationAlongEachAxis) {
  at::manual_seed(0);
  const at::Tensor images = stripes(131), factors = at::rand({131}) + 1,
                   rows = (images.transpose(0, 1).flatten(1) / factors.unsqueeze(1)).to(at::kDouble);
  const Covariance seen =
      Covariance::of(images.narrow(0, 0, 1)).merged(Covariance::of(images.narrow(0, 1, 3)));
  const at::Tensor moments = seen.secondMoments(factors), all = rows.mm(rows.t()) / rows.size(1);
  ASSERT_EQ(moments.sizes(), at::IntArrayRef({2, 66, 66}));
  EXPECT_TRUE(moments[0].allclose(all.slice(0, 0, 66).slice(1, 0, 66), 0.05));
  EXPECT_TRUE(moments[1].slice(0, 0, 65).slice(1, 0, 65).allclose(all.slice(0, 66).slice(1, 66), 0.05));
  const auto [depth, height, width] = seen.neighbourCorrelations();
  EXPECT_EQ(depth, 0);
  EXPECT_NEAR(height, 0, 0.1);
  EXPECT_NEAR(width, 7.0 / 8, 0.03);
  EXPECT_TRUE(Covariance::of(images.contiguous(at::MemoryFormat::ChannelsLast))
                  .table()
                  .allclose(Covariance::of(images).table()));
}

TEST(WeightRounding, ErrorFeedbackLeaves16BitAccumulatorsTheirRoom) {
  at::manual_seed(0);
  for (int trial = 0; trial < 60; ++trial) {
    const int64_t channels = 1 + trial % 7 * 23;
    const runtime::Geometry geometry{
        .inputChannels = channels, .dims = 2, .windows = {{{}, {1 + trial % 2}, {1 + trial % 5}}}};
    const ErrorFeedback feedback =
        errorFeedbackFor(Covariance::of(stripes(channels)), at::ones({channels}), geometry);
    const int64_t k = geometry.gemmK();
    const at::Tensor weights = 1 + 0.01 * at::randn({k});  // so that each quad is near its limit
    std::vector<uint8_t> packed(runtime::packedBytes(1, k, runtime::WeightType::Int8));
    float scale, sum;
    roundMatrix(weights.const_data_ptr<float>(), 1, k, geometry.taps(), runtime::WeightType::Int8,
                {packed.data(), &scale, &sum}, &feedback);
    std::vector<int> quads(k);
    for (int64_t i = 0; i < k; ++i) {
      const int quantized = static_cast<int8_t>(packed[runtime::packedOffset(0, i, k)]);
      EXPECT_NEAR(quantized, weights[i].item<float>() / scale, 3);
      quads[i / 8 * 8 + i % 4 / 2 * 2] += quantized;
    }
    EXPECT_LE(std::ranges::max(quads), 128);
  }
}

// The squared error of one output's 32 weights.
double int4Error(const float* weights, const uint8_t* group, float scale) {
  uint32_t header;
  std::memcpy(&header, group, sizeof(header));
  const float step = std::bit_cast<float>(header & 0xffff0000U), lowest = std::bit_cast<float>(header << 16);
  double error = 0;
  for (int i = 0; i < runtime::kInt4GroupSize; ++i) {
    const int nibble = group[(1 + i / 8) * runtime::kPanelWidth * 4 + i % 4] >> (i & 4) & 15;
    error += std::pow(scale * (step * static_cast<float>(nibble) + lowest) - weights[i], 2);
  }
  return error;
}

TEST(WeightRounding, TheInt4FitBeatsADevicesRoundingToNearest) {
  at::manual_seed(0);
  const auto onDevice = torch::jit::getAllOperatorsFor(Symbol::fromQualString("jitquant::pack_weight")).at(0);
  double fitted = 0, nearest = 0;
  for (int trial = 0; trial < 100; ++trial) {
    const at::Tensor tensor = at::randn({1, 1, runtime::kInt4GroupSize});
    const float* weights = tensor.const_data_ptr<float>();
    std::array<uint8_t, runtime::kInt4GroupBytes> packed;
    float scale, sum;
    roundMatrix(weights, 1, runtime::kInt4GroupSize, 1, runtime::WeightType::Int4,
                {packed.data(), &scale, &sum});
    fitted += int4Error(weights, packed.data(), scale);
    torch::jit::Stack stack{tensor, 4, 1};
    onDevice->getOperation()(stack);
    nearest += int4Error(weights, stack[0].toTensor().const_data_ptr<uint8_t>(),
                         stack[1].toTensor()[0].item<float>());
  }
  EXPECT_LT(nearest, 100 * runtime::kInt4GroupSize * 0.01);  // 20 dB
  EXPECT_LT(fitted, 0.95 * nearest);
}

}  // namespace
}  // namespace jitquant::testing
