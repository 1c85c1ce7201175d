#include <deque>
#include <utility>

#include "reference.h"
#include "runtime/operators/conv_block.h"

namespace jitquant::runtime {
namespace {

int64_t volumeOf(const Extents& extents) {
  return extents[0] * extents[1] * extents[2];
}

Extents placeIn(const Extents& extents, int64_t index) {
  return {index / extents[2] / extents[1], index / extents[2] % extents[1], index % extents[2]};
}

struct Drawn {
  Geometry geometry;
  Extents extents{1, 1, 1};
  PaddingMode paddingMode = PaddingMode::Zeros;

  Image imageOf(Rows& input, int64_t images, int64_t dims = kAxes) const {
    Sizes sizes{images, input.channels};
    for (int64_t axis = kAxes - dims; axis < kAxes; ++axis) sizes.push_back(extents[axis]);
    return {{sizes, dims}, input.rows()};
  }

  // The input that a position of the padded axis stands for, or a negative number for zeros.
  int64_t unpadded(int64_t position, int64_t size) const {
    if (paddingMode == PaddingMode::Reflect) return size - 1 - std::abs(size - 1 - std::abs(position));
    if (paddingMode == PaddingMode::Replicate) return std::clamp<int64_t>(position, 0, size - 1);
    return paddingMode == PaddingMode::Circular ? (position + size) % size : position < size ? position : -1;
  }
};

Drawn anyConvolution(Dice& dice, bool isDepthwise, bool transposed, int64_t groups) {
  Drawn drawn{{transposed, true, groups, groups, groups, dice.among({1, 2, 2, 2, 3})}};
  Geometry& geometry = drawn.geometry;
  if (!isDepthwise) {
    const int64_t most = groups == 1 && geometry.dims < 3 ? 70 : 9;
    geometry.inputChannels *= dice.oneIn(3) ? dice.among({8, 16, 32}) : dice.between(1, most);
    geometry.outputChannels *= dice.between(2, most);
  }
  if (!transposed && dice.oneIn(3)) drawn.paddingMode = dice.any<PaddingMode>();
  const bool isUsual = dice.oneIn(2);
  const int64_t size = dice.among({1, 3, 3, 5}), stride = dice.among({1, 1, 2});
  for (int64_t axis = kAxes - geometry.dims; axis < kAxes; ++axis) {
    Window& window = geometry.windows[axis];
    window = isUsual ? Window{size, stride, 1, size / 2, size / 2}
                     : Window{dice.between(1, 4), dice.between(1, 3), dice.between(1, 2), dice.between(0, 3),
                              dice.between(transposed ? -1 : 0, 3)};
    const int64_t padding = window.before + window.after;
    const int64_t least = transposed ? std::max<int64_t>(0, padding - window.span()) + 2
                                     : std::max<int64_t>(1, window.span() - padding);
    drawn.extents[axis] = least + dice.between(0, geometry.dims == 1   ? 300
                                                  : geometry.dims == 3 ? 3
                                                  : isDepthwise        ? 40
                                                                       : 12);
    if (std::max(window.before, window.after) >= drawn.extents[axis]) drawn.paddingMode = PaddingMode::Zeros;
  }
  return drawn;
}

// Any four whole numbers of this size leave the kernels their room.
Floats exactWeights(Dice& dice, int64_t count) {
  Floats weights(count);
  std::ranges::generate(weights, [&] { return static_cast<float>(dice.between(-32, 32)); });
  return dice.oneIn(6) ? Floats(count, 32) : weights;
}

// `weight` lies as in torch, and `input(pixel, channel)` gives a value.
template <typename Input>
Doubles convolved(const Drawn& drawn, int64_t images, const Floats& weight, const Input& input) {
  const Geometry& g = drawn.geometry;
  const Extents outputs = outputExtents(g, drawn.extents),
                window{g.windows[0].size, g.windows[1].size, g.windows[2].size};
  const Extents &near = g.transposed ? drawn.extents : outputs, &far = g.transposed ? outputs : drawn.extents;
  const int64_t ins = g.inputChannels / g.groups, outs = g.outputChannels / g.groups, taps = volumeOf(window);
  Doubles result(images * volumeOf(outputs) * g.outputChannels);
  for (int64_t i = 0; i < images * volumeOf(near) * taps; ++i) {
    const int64_t tap = i % taps, own = i / taps % volumeOf(near), image = i / taps / volumeOf(near);
    int64_t reached = 0;
    for (int64_t axis = 0; axis < kAxes && reached >= 0; ++axis) {
      const Window& w = g.windows[axis];
      const int64_t position = drawn.unpadded(
          placeIn(near, own)[axis] * w.stride + placeIn(window, tap)[axis] * w.dilation - w.before,
          far[axis]);
      reached = position < 0 ? -1 : reached * far[axis] + position;
    }
    if (reached < 0) continue;
    double* sums = &result[(image * volumeOf(outputs) + (g.transposed ? reached : own)) * g.outputChannels];
    for (int64_t c = 0; c < g.inputChannels; ++c) {
      const double x = input(image * volumeOf(drawn.extents) + (g.transposed ? own : reached), c);
      for (int64_t n = 0, first = c / ins * outs; n < outs; ++n)
        sums[first + n] +=
            x * weight[(g.transposed ? c * outs + n : (first + n) * ins + c % ins) * taps + tap];
    }
  }
  return result;
}

// Lays whole numbers out as the packers would, with one scale for all.
struct PackedConvolution {
  PackedConvolution(const Geometry& g, const Floats& weight, float scale, const Floats& bias,
                    const Floats& zeroPoints)
      : channels(kChannelRows * g.phases() * g.outputChannels) {
    const int64_t columns = g.phases() * g.outputChannels, depth = g.gemmK(), outputs = g.gemmN(),
                  inputs = g.inputChannels / g.matrices(),
                  matrixBytes = packedBytes(outputs, depth, WeightType::Int8);
    Floats matrices(columns * depth);
    arrangeWeight(g, weight.data(), matrices.data());
    packed.resize(g.isDepthwise() ? matrices.size() : columns / outputs * matrixBytes);
    for (int64_t n = 0; n < columns; ++n) {
      channels[kScaleRow * columns + n] = scale;
      channels[kBiasRow * columns + n] = bias[n % g.outputChannels];
      for (int64_t k = 0; k < depth; ++k) {
        const float level = matrices[n * depth + k];
        packed[g.isDepthwise() ? k * columns + n
                               : n / outputs * matrixBytes + packedOffset(n % outputs, k, depth)] =
            static_cast<uint8_t>(static_cast<int>(level));
        channels[kSumRow * columns + n] += level;
        if (!zeroPoints.empty())
          channels[kShiftRow * columns + n] +=
              level * zeroPoints[n / outputs % g.matrices() * inputs + k % inputs];
      }
    }
  }

  Bytes packed;
  Floats channels;
};

void tryConvolution(const Kernels& kernels, Dice& dice, const Drawn& drawn, bool isQuantized,
                    bool takesFloats = false) {
  const Geometry& g = drawn.geometry;
  const int64_t images = dice.between(1, 2), taps = g.windows[0].size * g.windows[1].size * g.windows[2].size;
  Rows input(dice, images * volumeOf(drawn.extents), g.inputChannels, isQuantized, 0.02F,
             dice.among({0, 0, 5}));
  const Floats weight = exactWeights(dice, g.outputChannels * g.inputChannels / g.groups * taps),
               bias = dice.reals(g.outputChannels);
  const float scale = (isQuantized ? 1e-3F : 0.05F) / std::sqrt(static_cast<float>(g.gemmK()));
  const PackedConvolution layer(g, weight, scale, bias, input.zeroPoints);
  const bool hasGains = !isQuantized && !takesFloats && dice.oneIn(2);
  const Floats gains = dice.reals(g.inputChannels, hasGains ? 0.2F : 1, 1);
  Doubles exact = convolved(drawn, images, weight, [&](int64_t pixel, int64_t c) {
    return input.at(pixel, c) * (isQuantized ? 1.0 / input.scales[c] : gains[c]);
  });
  for (size_t i = 0; i < exact.size(); ++i) exact[i] = exact[i] * scale + bias[i % bias.size()];
  expectThroughEpilogue(
      dice, exact, volumeOf(outputExtents(g, drawn.extents)), g.outputChannels,
      [&](const Epilogue& epilogue, const ThreadPool& threads) {
        Conv({g, layer.packed.data(), layer.channels.data(), WeightType::Int8, takesFloats, input.qparams(),
              hasGains ? gains.data() : nullptr, drawn.paddingMode})
            .run(drawn.imageOf(input, images), epilogue, {kernels, threads});
      },
      isQuantized || takesFloats ? 0 : 0.02);
}

TEST(Convolution, WithFloatWeights) {
  onEveryIsa(80, [](const Kernels& kernels, Dice& dice) {
    const Drawn drawn = anyConvolution(dice, false, dice.oneIn(4), 1);
    const Geometry& g = drawn.geometry;
    const int64_t columns = g.phases() * g.outputChannels,
                  bytes = packedBytes(g.outputChannels, g.gemmK(), WeightType::Float32);
    Rows input(dice, volumeOf(drawn.extents), g.inputChannels, false);
    const Floats weight = dice.reals(g.outputChannels * g.inputChannels * g.windows[0].size *
                                     g.windows[1].size * g.windows[2].size);
    Floats matrices(columns * g.gemmK()), channels(kChannelRows * columns);
    Bytes packed(g.phases() * bytes);
    arrangeWeight(g, weight.data(), matrices.data());
    for (int64_t first = 0; first < columns; first += g.outputChannels)
      packMatrix(&matrices[first * g.gemmK()], g.outputChannels, g.gemmK(), WeightType::Float32,
                 {&packed[first / g.outputChannels * bytes], &channels[first],
                  &channels[kSumRow * columns + first]});
    const Doubles exact =
        convolved(drawn, 1, weight, [&](int64_t pixel, int64_t c) { return input.at(pixel, c); });
    expectThroughEpilogue(
        dice, exact, volumeOf(outputExtents(g, drawn.extents)), g.outputChannels,
        [&](const Epilogue& epilogue, const ThreadPool& threads) {
          Conv({g, packed.data(), channels.data(), WeightType::Float32, true, {}, nullptr, drawn.paddingMode})
              .run(drawn.imageOf(input, 1), epilogue, {kernels, threads});
        });
  });
}

TEST(Convolution, Dense) {
  onEveryIsa(200, [](const Kernels& kernels, Dice& dice) {
    tryConvolution(kernels, dice, anyConvolution(dice, false, false, 1), true);
  });
}

TEST(Convolution, GivesTheSameBitsOnAmx) {
  expectAmxLikeVnni(100, [](const Kernels& kernels, Dice& dice) {
    const Drawn drawn = anyConvolution(dice, false, dice.oneIn(4), 1);
    const Geometry& g = drawn.geometry;
    Rows input(dice, 2 * volumeOf(drawn.extents), g.inputChannels, true),
        output(dice, 2 * volumeOf(outputExtents(g, drawn.extents)), g.outputChannels, dice.oneIn(2));
    const PackedConvolution layer(g,
                                  exactWeights(dice, g.outputChannels * g.inputChannels * g.windows[0].size *
                                                         g.windows[1].size * g.windows[2].size),
                                  1e-4F, dice.reals(g.outputChannels), input.zeroPoints);
    Conv({g, layer.packed.data(), layer.channels.data(), WeightType::Int8, false, input.qparams(), nullptr,
          drawn.paddingMode})
        .run(drawn.imageOf(input, 2), {.output = {output.data(), g.outputChannels, output.qparams()}},
             {kernels});
    return std::pair(output.floats, output.values);
  });
}

TEST(Convolution, WithManyChannelsOnASmallImage) {
  onEveryIsa(30, [](const Kernels& kernels, Dice& dice) {
    const auto anyWindow = [&] {
      return Window{dice.between(1, 3), dice.among({1, 1, 2}), dice.among({1, 1, 2}), dice.between(1, 2),
                    dice.between(1, 2)};
    };
    const Drawn drawn{{false,
                       true,
                       1,
                       dice.among({128, 136}),
                       dice.between(5, 70),
                       3,
                       {Window(), anyWindow(), anyWindow()}},
                      {dice.between(1, 2), dice.between(3, 8), dice.between(3, 8)}};
    tryConvolution(kernels, dice, drawn, true);
  });
}

TEST(Convolution, WithFewOutputs) {
  onEveryIsa(60, [](const Kernels& kernels, Dice& dice) {
    Drawn drawn = anyConvolution(dice, false, dice.oneIn(5), 1);
    drawn.geometry.outputChannels = dice.between(1, 4);
    tryConvolution(kernels, dice, drawn, !dice.oneIn(5) || drawn.geometry.transposed);
  });
}

TEST(Convolution, DepthwiseWithASquareWindow) {
  onEveryIsa(60, [](const Kernels& kernels, Dice& dice) {
    const int64_t channels = dice.between(8, 100), size = dice.among({3, 5, 7});
    const auto anyWindow = [&] {
      return Window{size, dice.between(1, 2), 1, dice.between(0, size), dice.between(0, size)};
    };
    const Drawn drawn{{false, true, channels, channels, channels, 2, {Window(), anyWindow(), anyWindow()}},
                      {1, dice.between(size, 12), dice.between(size, 30)}};
    tryConvolution(kernels, dice, drawn, true);
  });
}

TEST(ConvBlock, GivesTheBitsOfSeparateCalls) {
  onEveryIsa(100, [](const Kernels& kernels, Dice& dice) {
    const int64_t dims = dice.among({1, 2, 2, 2, 3}), images = dice.between(1, 3), count = dice.between(2, 3);
    Extents extents{1, 1, 1};
    for (int64_t axis = kAxes - dims; axis < kAxes; ++axis)
      extents[axis] = dice.between(1, axis == kAxes - dims ? 30 : 9);
    std::deque<Rows> tensors;
    std::deque<PackedConvolution> layers;
    std::vector<ConvBlock::Stage> stages;
    tensors.emplace_back(dice, images * volumeOf(extents), dice.between(2, 40), true, 0.02F,
                         dice.among({0, 5}));
    const Image input = Drawn{{}, extents}.imageOf(tensors[0], images, dims);
    Epilogue last;
    for (int64_t i = 0; i < count; ++i) {
      Rows& from = tensors.back();
      const int64_t groups = dice.oneIn(2) ? from.channels : 1, size = dice.among({1, 3, 5});
      Geometry g{false, true, groups, from.channels, groups > 1 ? groups : dice.between(2, 70), dims};
      for (int64_t axis = kAxes - dims; axis < kAxes; ++axis)
        g.windows[axis] = {size, dice.among({1, 1, 2}), 1, size / 2 + dice.among({0, 0, 0, 3}),
                           size / 2 + dice.among({0, 0, 0, 3})};
      const PackedConvolution& layer = layers.emplace_back(
          g, exactWeights(dice, g.outputChannels * g.inputChannels / groups * g.taps()),
          1e-3F / std::sqrt(static_cast<float>(g.gemmK())), dice.reals(g.outputChannels), from.zeroPoints);
      const Image image =
          Drawn{{}, std::exchange(extents, outputExtents(g, extents))}.imageOf(from, images, dims);
      Rows& to = tensors.emplace_back(dice, images * volumeOf(extents), g.outputChannels,
                                      i + 1 < count || dice.oneIn(2));
      last = {dice.oneIn(3) ? Activation::Silu : Activation::Clamp,
              -1,
              2,
              Combine::None,
              {},
              {to.data(), to.channels, to.qparams()}};
      stages.push_back(
          {Conv({g, layer.packed.data(), layer.channels.data(), WeightType::Int8, false, from.qparams()}),
           last});
      if (i + 1 == count && dice.oneIn(2))
        last.combine = Combine::AddAfter,
        last.other = tensors.emplace_front(dice, images * volumeOf(extents), to.channels, true).rows();
      stages.back().conv.run(image, last, {kernels});
    }
    const Rows want = tensors.back();
    std::ranges::fill(tensors.back().floats, 0);
    std::ranges::fill(tensors.back().values, 0);
    ConvBlock(stages, dice.among({100, 1000, 10000, 100000}))
        .run(input, last, {kernels, threadsOf(dice.between(1, 3))});
    EXPECT_TRUE(want.floats == tensors.back().floats && want.values == tensors.back().values);
  });
}

TEST(Convolution, Grouped) {
  onEveryIsa(60, [](const Kernels& kernels, Dice& dice) {
    tryConvolution(kernels, dice, anyConvolution(dice, false, false, dice.between(2, 6)), true);
  });
}

TEST(Convolution, Depthwise) {
  onEveryIsa(200, [](const Kernels& kernels, Dice& dice) {
    tryConvolution(kernels, dice,
                   anyConvolution(dice, true, false, dice.between(2, dice.oneIn(4) ? 150 : 40)), true);
  });
}

TEST(Convolution, Transposed) {
  onEveryIsa(80, [](const Kernels& kernels, Dice& dice) {
    tryConvolution(kernels, dice, anyConvolution(dice, false, true, dice.among({1, 1, 2, 3})), true);
  });
}

TEST(Convolution, WeightOnly) {
  onEveryIsa(60, [](const Kernels& kernels, Dice& dice) {
    const bool isDepthwise = dice.oneIn(3);
    const Drawn drawn =
        anyConvolution(dice, isDepthwise, !isDepthwise && dice.oneIn(4), dice.between(1 + isDepthwise, 3));
    tryConvolution(kernels, dice, drawn, false, true);
  });
}

TEST(Convolution, WithARangeForEachWindow) {
  onEveryIsa(40, [](const Kernels& kernels, Dice& dice) {
    tryConvolution(kernels, dice, anyConvolution(dice, false, false, 1), false);
  });
}

}  // namespace
}  // namespace jitquant::runtime
