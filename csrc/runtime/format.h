// The numbers and layouts that a native file holds. They are a stored format: see docs/native-format.md.
#pragma once

#include <cstdint>

namespace jitquant::runtime {

constexpr int64_t kFormatVersion = 1;

// A packed matrix is a list of panels, each with the weights of this many outputs.
constexpr int64_t kPanel = 16;
// 8 bits: a panel is [depth / 4][kPanel][4], with the depth padded to a multiple of this.
constexpr int64_t kDepthStep = 8;
// 4 bits: a panel is a list of groups, each a header word for each output and then [4][kPanel][4] bytes.
constexpr int64_t kGroup = 32, kGroupBytes = kPanel * (4 + kGroup / 2);
// Sums over more inputs could overflow 32 bits.
constexpr int64_t kMostDepth = 1 << 18;

// The rows of a layer's `channels`, which has a column for each output.
enum ChannelRow : int64_t {
  kScaleRow,
  kBiasRow,
  kSumRow,    // of the output's weights, in units of its scale
  kShiftRow,  // the product of those weights with the zero points of a static input
  kChannelRows,
};

// A table's row ends in its scale and its offset, as two floats.
constexpr int64_t kRowTrailerBytes = 8;

// The tensors that one call of `cat` can join.
constexpr int64_t kMostParts = 8;

enum class Activation : int64_t {
  None,
  Clamp,
  LeakyRelu,
  Silu,
  Gelu,
  GeluTanh,
  Hardswish,
  Hardsigmoid,
  Sigmoid,
  Tanh,
  Count,
};

// What an epilogue does with its other operand, before or after the activation.
enum class Combine : int64_t { None, AddBefore, AddAfter, Multiply, Count };

enum class Norm : int64_t { None, Layer, Rms, Count };

enum class Resampling : int64_t {
  Max,
  Average,
  AverageInside,  // padding does not count
  Adaptive,
  Nearest,
  Linear,
  LinearAligned,  // the corner pixels' centres coincide
  Count,
};

enum class Masking : int64_t {
  Fused,  // as scaled_dot_product_attention: true keeps, a float is added, and a wholly hidden row gives
          // zeros
  Add,
  Fill,  // true replaces the score
  Count,
};

enum class Cell : int64_t { Lstm, Gru, Tanh, Relu, Count };

enum class BagMode : int64_t { Sum, Mean, Max, Count };

}  // namespace jitquant::runtime
