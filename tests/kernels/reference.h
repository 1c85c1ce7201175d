// Plain versions of what several kernels share: qparams, packed weights and the epilogue.
#pragma once

#include <bit>
#include <cstring>
#include <functional>

#include "runtime/packing.h"
#include "support.h"

namespace jitquant::runtime {

// Rows of channels, as floats or as quantized values, with `gap` elements between them.
struct Rows {
  Rows(Dice& dice, int64_t rows, int64_t channels, bool isQuantized, float step = 0.02F, int64_t gap = 0)
      : channels(channels), stride(channels + gap) {
    if (isQuantized) {
      values = dice.values(rows * stride - gap);
      scales = dice.reals(channels, step / 2, step);
      // At times with one that makes padding add nothing, so that a kernel may skip it.
      zeroPoints.assign(channels, static_cast<float>(dice.among({0, 128})));
      if (!dice.oneIn(3))
        std::ranges::generate(zeroPoints, [&] { return static_cast<float>(dice.between(0, 255)); });
    } else {
      floats = dice.reals(rows * stride - gap, -100 * step, 100 * step);
    }
  }

  QParams qparams() const { return scales.empty() ? QParams() : QParams{scales.data(), zeroPoints.data()}; }
  void* data() { return scales.empty() ? static_cast<void*>(floats.data()) : values.data(); }
  InputRows rows() { return {data(), stride, qparams()}; }

  double at(int64_t row, int64_t c) const {
    const int64_t i = row * stride + c;
    return scales.empty() ? floats[i] : (values[i] - double{zeroPoints[c]}) * scales[c];
  }

  int64_t channels, stride;
  Floats floats, scales, zeroPoints;
  Bytes values;
};

// The weights that a packed matrix stands for, in units of each output's scale. Follows
// docs/native-format.md.
inline Doubles unpacked(const uint8_t* bytes, int64_t outputs, int64_t depth, int64_t bits) {
  Doubles values;
  for (int64_t n = 0; n < outputs; ++n) {
    const uint8_t* panel = bytes + n / 16 * packedBytes(16, depth, WeightType(bits));
    for (int64_t k = 0; k < depth; ++k) {
      if (bits == 8) {
        values.push_back(static_cast<int8_t>(panel[k / 4 * 64 + n % 16 * 4 + k % 4]));
        continue;
      }
      const uint8_t* group = panel + k / 32 * 320;
      uint32_t header;
      std::memcpy(&header, group + n % 16 * 4, 4);
      const int nibble = group[64 + k % 32 / 8 * 64 + n % 16 * 4 + k % 4] >> (k % 8 / 4 * 4) & 15;
      values.push_back(double{std::bit_cast<float>(header & 0xffff0000U)} * nibble +
                       std::bit_cast<float>(header << 16));
    }
  }
  return values;
}

inline double activated(const Epilogue& epilogue, double x) {
  const double logistic = 1 / (1 + std::exp(-x)), ramp = std::clamp(x / 6 + 0.5, 0.0, 1.0);
  switch (epilogue.activation) {
    case Activation::Clamp:
      return std::clamp<double>(x, epilogue.alpha, epilogue.beta);
    case Activation::LeakyRelu:
      return x < 0 ? x * epilogue.alpha : x;
    case Activation::Silu:
      return x * logistic;
    case Activation::Gelu:
      return x * std::erfc(-x / std::sqrt(2)) / 2;
    case Activation::GeluTanh:
      return x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
    case Activation::Hardswish:
      return x * ramp;
    case Activation::Hardsigmoid:
      return ramp;
    case Activation::Sigmoid:
      return logistic;
    case Activation::Tanh:
      return std::tanh(x);
    default:
      return x;
  }
}

// Draws an epilogue, has `run` fill its output, and compares that with the epilogue of `exact`, which is
// [images][pixels][channels]. The result must not depend on the number of threads.
inline void expectThroughEpilogue(Dice& dice, const Doubles& exact, int64_t pixels, int64_t channels,
                                  const std::function<void(const Epilogue&, const ThreadPool&)>& run,
                                  double slack = 0) {
  const int64_t rows = std::ssize(exact) / channels;
  Rows other(dice, rows, channels, dice.oneIn(2)), output(dice, rows, channels, dice.oneIn(2), 0.05F);
  const bool isQuantized = output.qparams().scales, isNchw = !isQuantized && dice.oneIn(3);
  // At times with the program max(x, operand) * constant, whose operand lies transposed.
  const Floats constants = dice.reals(channels), operand = dice.reals(rows * channels, -2, 0);
  const Step steps[] = {{{Opcode::Operand, {0}}, 0},
                        {{Opcode::Operand, {1}}, 1},
                        {{Opcode::Maximum, {0, 1}}, 2},
                        {{Opcode::Channel, {0}}, 0},
                        {{Opcode::Multiply, {2, 0}}, 1}};
  const ProgramParams program{
      steps, std::ssize(steps), 3, constants.data(), channels, {{}, {operand.data(), 1, {}, rows}}};
  Epilogue epilogue{dice.oneIn(2) ? dice.any<Activation>() : static_cast<Activation>(dice.between(0, 1)),
                    dice.real(-1, 0.2F),
                    dice.real(0.5F, 6),
                    dice.oneIn(2) ? dice.any<Combine>() : Combine::None,
                    other.rows(),
                    {output.data(), channels, output.qparams(), isNchw ? pixels : 0},
                    dice.oneIn(4) ? &program : nullptr};
  const Floats slopes = dice.reals(channels);
  if (epilogue.activation == Activation::LeakyRelu && dice.oneIn(2)) epilogue.slopes = slopes.data();
  run(epilogue, threadsOf(3));
  const Rows shared = output;
  std::ranges::fill(output.floats, 0);
  std::ranges::fill(output.values, 0);
  run(epilogue, threadsOf(1));
  ASSERT_TRUE(shared.floats == output.floats && shared.values == output.values) << "the threads matter";

  const double tolerance = 5e-4 * (1 + largestOf(exact)) + 5 * slack;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t c = 0; c < channels; ++c) {
      const double y = other.at(row, c);
      if (epilogue.slopes) epilogue.alpha = slopes[c];
      double want =
          activated(epilogue, exact[row * channels + c] + (epilogue.combine == Combine::AddBefore ? y : 0));
      want = epilogue.combine == Combine::AddAfter   ? want + y
             : epilogue.combine == Combine::Multiply ? want * y
                                                     : want;
      if (epilogue.program) want = std::max<double>(want, operand[c * rows + row]) * constants[c];
      const double step = isQuantized ? output.scales[c] : 0;
      if (isQuantized)
        want = std::clamp(want, -output.zeroPoints[c] * step, (255 - output.zeroPoints[c]) * step);
      const double got =
          isNchw ? output.floats[(row / pixels * channels + c) * pixels + row % pixels] : output.at(row, c);
      ASSERT_NEAR(want, got, tolerance + step / 2) << "at row " << row << ", channel " << c;
    }
  }
}

}  // namespace jitquant::runtime
