#include "reference.h"
#include "runtime/operators/norm.h"
#include "runtime/operators/taps.h"

namespace jitquant::runtime {
namespace {

TEST(Elementwise, AppliesItsEpilogue) {
  onEveryIsa(200, [](const Kernels& kernels, Dice& dice) {
    const int64_t images = dice.between(1, 3), pixels = dice.between(1, 200),
                  channels = dice.between(1, dice.oneIn(3) ? 4 : 70);
    Rows input(dice, images * pixels, channels, dice.oneIn(2), dice.oneIn(8) ? 50 : 0.05F);
    const bool isNchw = !input.qparams().scales && dice.oneIn(2);
    const Dim dims[] = {{pixels, 1}, {images, channels * pixels}};
    const InputRows nchw{input.data(), 1, {}, pixels, dims, 2};
    Doubles exact;
    for (int64_t row = 0; row < images * pixels; ++row) {
      for (int64_t c = 0; c < channels; ++c)
        exact.push_back(isNchw ? input.floats[(row / pixels * channels + c) * pixels + row % pixels]
                               : input.at(row, c));
    }
    expectThroughEpilogue(
        dice, exact, pixels, channels, [&](const Epilogue& epilogue, const ThreadPool& threads) {
          runKernel(kernels.elementwise,
                    {isNchw ? nchw : input.rows(), images, pixels, channels, false, epilogue}, threads);
        });
  });
}

TEST(Elementwise, KeepsNanInFloats) {
  onEveryIsa(40, [](const Kernels& kernels, Dice& dice) {
    const Floats input{NAN, 1e30F, -1e30F, 0};
    Floats got(input.size());
    const Epilogue epilogue{dice.any<Activation>(), 0.25F, 6, Combine::None, {}, {got.data(), 4}};
    runKernel(kernels.elementwise, {{input.data(), 4}, 1, 1, 4, false, epilogue}, threadsOf(1));
    EXPECT_TRUE(std::isnan(got[0]));
    for (const int i : {1, 2, 3}) {
      const double want = activated(epilogue, input[i]);
      EXPECT_NEAR(got[i], want, 1e-4 * std::max(1.0, std::abs(want)));
    }
  });
}

TEST(Elementwise, MultipliesByAGateForEachImage) {
  onEveryIsa(60, [](const Kernels& kernels, Dice& dice) {
    const int64_t images = dice.between(1, 3), pixels = dice.between(1, 200), channels = dice.between(1, 150);
    Rows input(dice, images * pixels, channels, dice.oneIn(2)), gates(dice, images, channels, dice.oneIn(2)),
        output(dice, images * pixels, channels, dice.oneIn(2));
    const Epilogue epilogue{.combine = Combine::Multiply,
                            .other = gates.rows(),
                            .output = {output.data(), channels, output.qparams()}};
    runKernel(kernels.elementwise, {input.rows(), images, pixels, channels, true, epilogue}, threadsOf(3));
    for (int64_t i = 0; i < images * pixels * channels; ++i) {
      const int64_t row = i / channels, c = i % channels;
      const double step = output.qparams().scales ? output.scales[c] : 0,
                   want = input.at(row, c) * gates.at(row / pixels, c);
      ASSERT_NEAR(step == 0
                      ? want
                      : std::clamp(want, -output.zeroPoints[c] * step, (255 - output.zeroPoints[c]) * step),
                  output.at(row, c), step / 2 + 1e-4);
    }
  });
}

TEST(GroupNorm, StandardizesEachGroupOfEachImage) {
  onEveryIsa(80, [](const Kernels& kernels, Dice& dice) {
    const int64_t images = dice.between(1, 3), pixels = dice.between(1, 150), groups = dice.between(1, 20),
                  width = dice.between(1, dice.oneIn(4) ? 40 : 5), channels = groups * width;
    Rows input(dice, images * pixels, channels, dice.oneIn(2));
    const float level = dice.oneIn(3) ? 300 : 0;
    for (float& x : input.floats) x += level;
    const Floats gains = dice.reals(channels), offsets = dice.reals(channels);
    Doubles exact(images * pixels * channels);
    for (int64_t i = 0; i < images * groups; ++i) {
      const auto forElements = [&](auto body) {
        for (int64_t j = 0; j < pixels * width; ++j)
          body(i / groups * pixels + j / width, i % groups * width + j % width);
      };
      double mean = 0, variance = 0.1, size = static_cast<double>(pixels * width);
      forElements([&](int64_t row, int64_t c) { mean += input.at(row, c) / size; });
      forElements([&](int64_t row, int64_t c) { variance += std::pow(input.at(row, c) - mean, 2) / size; });
      forElements([&](int64_t row, int64_t c) {
        exact[row * channels + c] = (input.at(row, c) - mean) / std::sqrt(variance) * gains[c] + offsets[c];
      });
    }
    expectThroughEpilogue(
        dice, exact, pixels, channels, [&](const Epilogue& epilogue, const ThreadPool& threads) {
          const Image image{{Sizes{images, channels, pixels}, 1}, input.rows()};
          const GroupNorm norm(image, groups, {Norm::Layer, 0.1F, gains.data(), offsets.data()},
                               {kernels, threads});
          norm.prepare(image, epilogue, {kernels, threads}).run(threads);
        });
  });
}

TEST(Resample, PicksValuesThatKeepTheirQParams) {
  onEveryIsa(20, [](const Kernels& kernels, Dice& dice) {
    const int64_t channels = dice.between(1, 150), outputs = dice.between(1, 90);
    Rows input(dice, 2 * outputs, channels, true);
    Bytes got(outputs * channels);
    const AxisTaps one = AxisTaps::resize(Resampling::Nearest, 1, 1),
                   pairs = AxisTaps::pool(Resampling::Max, 2 * outputs, {2, 2}, false);
    runKernel(kernels.resample,
              {input.rows(),
               1,
               channels,
               {one.taps(), one.taps(), pairs.taps()},
               true,
               {.output = {got.data(), channels, input.qparams()}}},
              threadsOf(3));
    for (int64_t i = 0; i < outputs * channels; ++i) {
      const int64_t first = i + i / channels * channels;
      ASSERT_EQ(got[i], std::max(input.values[first], input.values[first + channels]));
    }
  });
}

// Which inputs an output reads is tested against torch's ops, in tests/python/native.
TEST(Resample, ReducesWhatTheTapsName) {
  onEveryIsa(200, [](const Kernels& kernels, Dice& dice) {
    const auto kind = dice.any<Resampling>();
    const int64_t images = dice.between(1, 2), channels = dice.between(1, dice.among({150, 20, 20, 1}));
    const bool isGlobal = kind == Resampling::Adaptive && dice.oneIn(2);
    const auto anyAxis = [&](int64_t most) {
      const int64_t size = dice.between(1, 3), inputs = dice.between(1, most);
      if (kind >= Resampling::Adaptive)
        return AxisTaps::resize(kind, inputs, isGlobal ? 1 : dice.between(1, most));
      return AxisTaps::pool(kind, inputs + size - 1, {size, dice.between(1, 2), 1, size / 2, size / 2},
                            dice.oneIn(2));
    };
    const std::array axes{dice.oneIn(2) ? anyAxis(2) : AxisTaps::resize(Resampling::Nearest, 1, 1),
                          anyAxis(channels > 20 ? 12 : 80), anyAxis(24)};
    const Taps z = axes[0].taps(), y = axes[1].taps(), x = axes[2].taps();
    Rows input(dice, images * z.inputs * y.inputs * x.inputs, channels, !dice.oneIn(3));
    const int64_t pixels = z.outputs * y.outputs * x.outputs;
    Doubles exact(images * pixels * channels, kind == Resampling::Max ? -INFINITY : 0);
    for (int64_t row = 0; row < images * pixels; ++row) {
      const int64_t a = row / x.outputs / y.outputs % z.outputs, b = row / x.outputs % y.outputs,
                    c = row % x.outputs;
      for (int64_t i = z.starts[a]; i < z.starts[a + 1]; ++i) {
        for (int64_t j = y.starts[b]; j < y.starts[b + 1]; ++j) {
          for (int64_t k = x.starts[c]; k < x.starts[c + 1]; ++k) {
            const int64_t pixel =
                ((row / pixels * z.inputs + z.positions[i]) * y.inputs + y.positions[j]) * x.inputs +
                x.positions[k];
            for (int64_t n = 0; n < channels; ++n) {
              double& sum = exact[row * channels + n];
              sum = kind == Resampling::Max
                        ? std::max(sum, input.at(pixel, n))
                        : sum + input.at(pixel, n) * z.weights[i] * y.weights[j] * x.weights[k];
            }
          }
        }
      }
    }
    expectThroughEpilogue(
        dice, exact, pixels, channels, [&](const Epilogue& epilogue, const ThreadPool& threads) {
          runKernel(kernels.resample,
                    {input.rows(), images, channels, {z, y, x}, kind == Resampling::Max, epilogue}, threads);
        });
  });
}

}  // namespace
}  // namespace jitquant::runtime
