#include "reference.h"

namespace jitquant::runtime {
namespace {

struct Layer {
  Layer(Dice& dice, int64_t outputs, int64_t depth, int64_t bits)
      : original(dice.weights(outputs * depth)),
        packed(packedBytes(outputs, depth, WeightType(bits))),
        channels(kChannelRows * outputs) {
    packMatrix(original.data(), outputs, depth, WeightType(bits),
               {packed.data(), &channels[kScaleRow * outputs], &channels[kSumRow * outputs]});
    std::ranges::copy(dice.reals(outputs), &channels[kBiasRow * outputs]);
    values = unpacked(packed.data(), outputs, depth, bits);
    weights = {packed.data(), WeightType(bits), outputs, depth, channels.data(), outputs};
  }

  Doubles times(const Doubles& input) const {
    Doubles result;
    for (size_t first = 0; first < input.size(); first += weights.k) {
      for (int64_t n = 0; n < weights.n; ++n) {
        const double* own = &values[n * weights.k];
        result.push_back(std::inner_product(own, own + weights.k, &input[first], 0.0) * channels[n] +
                         channels[kBiasRow * weights.n + n]);
      }
    }
    return result;
  }

  Floats original;
  Bytes packed;
  Floats channels;
  Doubles values;
  Weights weights;
};

Layer anyLayer(Dice& dice, int64_t bits) {
  return {dice, dice.oneIn(6) ? dice.between(200, 500) : dice.between(1, 80),
          dice.oneIn(6) ? dice.between(500, 1100) : dice.between(2, 90), bits};
}

int64_t anyRowCount(Dice& dice) {
  return dice.oneIn(3) ? 1 : dice.oneIn(5) ? dice.between(60, 150) : dice.between(2, 30);
}

// Each row spans the 256 values of qparams of its own, so that quantizing loses nothing.
Floats roundRows(Dice& dice, int64_t rows, int64_t width) {
  Floats values;
  for (int64_t row = 0; row < rows; ++row) {
    Bytes quantized = dice.values(width);
    quantized.front() = 0, quantized.back() = 255;
    const float step = dice.real(0.001F, 0.004F), zeroPoint = static_cast<float>(dice.between(0, 255));
    for (const float value : quantized) values.push_back((value - zeroPoint) * step);
  }
  return values;
}

TEST(Packing, StaysNearTheWeights) {
  for (int seed = 0; seed < 100; ++seed) {
    Dice dice(seed);
    const Layer layer = anyLayer(dice, seed % 2 ? 4 : 8);
    for (size_t i = 0; i < layer.values.size(); ++i)
      ASSERT_NEAR(layer.values[i] * layer.channels[i / layer.weights.k], layer.original[i],
                  seed % 2 ? 0.15 : 0.05);
  }
}

TEST(Packing, RefusesWeightsThatAreNotFinite) {
  Floats weights{1, NAN}, columns(2);
  Bytes packed(packedBytes(1, 2, WeightType::Int4));
  for (const int64_t bits : {4, 8})
    EXPECT_THROW(
        packMatrix(weights.data(), 1, 2, WeightType(bits), {packed.data(), &columns[0], &columns[1]}),
        std::runtime_error);
}

TEST(Linear, WithARangeForEachRow) {
  onEveryIsa(200, [](const Kernels& kernels, Dice& dice) {
    const Layer layer = anyLayer(dice, dice.among({4, 8}));
    const int64_t rows = anyRowCount(dice), width = layer.weights.k;
    const Floats input = roundRows(dice, rows, width);
    const bool backwards = dice.oneIn(2);
    expectThroughEpilogue(dice, layer.times({input.begin(), input.end()}), 1, layer.weights.n,
                          [&](const Epilogue& epilogue, const ThreadPool& threads) {
                            runKernel(kernels.linear,
                                      {.input = {input.data(), width},
                                       .rows = rows,
                                       .weights = layer.weights,
                                       .epilogue = epilogue,
                                       .backwards = backwards},
                                      threads);
                          });
  });
}

TEST(Linear, WeightOnly) {
  onEveryIsa(60, [](const Kernels& kernels, Dice& dice) {
    Layer layer = anyLayer(dice, 8);
    layer.weights.takesFloats = true;
    const int64_t rows = anyRowCount(dice), width = layer.weights.k;
    const Floats input = dice.reals(rows * width);
    expectThroughEpilogue(
        dice, layer.times({input.begin(), input.end()}), 1, layer.weights.n,
        [&](const Epilogue& epilogue, const ThreadPool& threads) {
          runKernel(
              kernels.linear,
              {.input = {input.data(), width}, .rows = rows, .weights = layer.weights, .epilogue = epilogue},
              threads);
        });
  });
}

TEST(Linear, WithStaticQParams) {
  onEveryIsa(150, [](const Kernels& kernels, Dice& dice) {
    Layer layer = anyLayer(dice, 8);
    const int64_t rows = anyRowCount(dice), width = layer.weights.k, outputs = layer.weights.n;
    Rows input(dice, rows, width, true);
    Floats floats;
    Doubles steps;  // a grid's scales are part of the weights
    for (int64_t i = 0; i < rows * width; ++i) {
      floats.push_back(static_cast<float>(input.at(i / width, i % width)));
      steps.push_back(input.values[i] - double{input.zeroPoints[i % width]});
    }
    for (int64_t n = 0; n < outputs; ++n) {
      layer.channels[n] /= 500;
      layer.channels[kShiftRow * outputs + n] = static_cast<float>(std::inner_product(
          input.zeroPoints.begin(), input.zeroPoints.end(), &layer.values[n * width], 0.0));
    }
    const InputRows source = dice.oneIn(2) ? input.rows() : InputRows{floats.data(), width};
    expectThroughEpilogue(dice, layer.times(steps), 1, outputs,
                          [&](const Epilogue& epilogue, const ThreadPool& threads) {
                            runKernel(kernels.linear,
                                      {.input = source,
                                       .rows = rows,
                                       .qparams = input.qparams(),
                                       .weights = layer.weights,
                                       .epilogue = epilogue},
                                      threads);
                          });
  });
}

Floats product(const Kernels& kernels, const Layer& layer, const Floats& input,
               const Normalization& norm = {}) {
  const int64_t width = layer.weights.k, outputs = layer.weights.n, rows = std::ssize(input) / width;
  Floats result(rows * outputs);
  runKernel(kernels.linear,
            {.input = {input.data(), width},
             .rows = rows,
             .norm = norm,
             .weights = layer.weights,
             .epilogue = {.output = {result.data(), outputs}}},
            threadsOf(1));
  return result;
}

TEST(Linear, KeepsEachRowToItself) {
  onEveryIsa(40, [](const Kernels& kernels, Dice& dice) {
    const Layer layer = anyLayer(dice, dice.among({4, 8}));
    const int64_t rows = dice.between(3, 20), width = layer.weights.k, outputs = layer.weights.n;
    Floats input = dice.reals(rows * width);
    input[dice.between(0, width - 1)] = dice.oneIn(2) ? NAN : INFINITY;
    input[width] = 1e30F;
    const Floats all = product(kernels, layer, input);
    EXPECT_TRUE(std::all_of(&all[0], &all[outputs], [](float x) { return std::isnan(x); }));
    EXPECT_EQ(product(kernels, layer, {input.end() - width, input.end()}),
              Floats(all.end() - outputs, all.end()));
  });
}

TEST(Linear, GivesTheSameBitsOnAmx) {
  expectAmxLikeVnni(60, [](const Kernels& kernels, Dice& dice) {
    const Layer layer = anyLayer(dice, 8);
    return product(kernels, layer, dice.reals(anyRowCount(dice) * layer.weights.k));
  });
}

TEST(Linear, DoesNotOverflowAtItsGreatestDepth) {
  onEveryIsa(1, [](const Kernels& kernels, Dice& dice) {
    Layer layer(dice, 1, kMaxK, 8);
    const Floats ones(kMaxK, 1);
    packMatrix(ones.data(), 1, kMaxK, WeightType::Int8,
               {layer.packed.data(), &layer.channels[kScaleRow], &layer.channels[kSumRow]});
    EXPECT_NEAR(product(kernels, layer, ones)[0], kMaxK, 4);
  });
}

TEST(Norm, AloneAndBeforeALayer) {
  onEveryIsa(60, [](const Kernels& kernels, Dice& dice) {
    const Layer layer = anyLayer(dice, 8);
    const int64_t rows = anyRowCount(dice), width = layer.weights.k;
    const Floats input = dice.reals(rows * width, dice.oneIn(2) ? -9 : 5, 9), gains = dice.reals(width),
                 offsets = dice.reals(width);
    const Normalization norm{dice.any<Norm>(), 1e-3F, gains.data(), offsets.data()};
    Doubles want;
    for (const float* row = input.data(); row != input.data() + input.size(); row += width) {
      const double size = static_cast<double>(width),
                   mean = norm.kind == Norm::Layer ? std::accumulate(row, row + width, 0.0) / size : 0;
      double energy = 0;
      for (int64_t i = 0; i < width; ++i) energy += (row[i] - mean) * (row[i] - mean);
      const double spread = norm.kind == Norm::None ? 1 : std::sqrt(energy / size + norm.epsilon);
      for (int64_t i = 0; i < width; ++i) want.push_back((row[i] - mean) / spread * gains[i] + offsets[i]);
    }
    Floats got(input.size());
    runKernel(kernels.norm, {{input.data(), width}, rows, width, norm, {.output = {got.data(), width}}},
              threadsOf(3));
    expectNear(want, got, 1e-4);
    EXPECT_EQ(product(kernels, layer, input, norm), product(kernels, layer, got));
  });
}

}  // namespace
}  // namespace jitquant::runtime
