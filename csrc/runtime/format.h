// The numbers and layouts that a native file holds. They are a stored format: see docs/native-format.md.
#pragma once

#include "runtime/arithmetic.h"

namespace jitquant::runtime {

constexpr int64_t kFormatVersion = 2;  // the newest

// A file names a type by its number of bits. Tables use the first two, as unsigned values.
enum class WeightType : int64_t { Int4 = 4, Int8 = 8, Float32 = 32 };

// A packed matrix of N outputs and K inputs is a list of panels, each with the weights of this many outputs.
constexpr int64_t kPanelWidth = 16;
// Int8: a panel is [K / 4][kPanelWidth][4], with K padded to a multiple of this.
constexpr int64_t kKAlignment = 8;
// Int4: a panel is a list of groups, each a header word for each output and then [4][kPanelWidth][4] bytes.
constexpr int64_t kInt4GroupSize = 32, kInt4GroupBytes = kPanelWidth * (4 + kInt4GroupSize / 2);
// With a larger K, an accumulator could overflow 32 bits.
constexpr int64_t kMaxK = 1 << 18;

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
constexpr int64_t kMaxCatParts = 8;

// A convolution or a pool has up to this many spatial axes.
constexpr int64_t kAxes = 3;

[[gnu::always_inline]] constexpr int64_t panelBytes(int64_t k, WeightType type) {
  return type == WeightType::Int8   ? roundUp(k, kKAlignment) * kPanelWidth
         : type == WeightType::Int4 ? ceilDiv(k, kInt4GroupSize) * kInt4GroupBytes
                                    : k * kPanelWidth * 4;
}

[[gnu::always_inline]] constexpr int64_t packedBytes(int64_t n, int64_t k, WeightType type) {
  return ceilDiv(n, kPanelWidth) * panelBytes(k, type);
}

// Where the Int8 weight of an output and an input lies in a matrix with `k` inputs.
constexpr int64_t packedOffset(int64_t output, int64_t input, int64_t k) {
  return output / kPanelWidth * panelBytes(k, WeightType::Int8) +
         (input / 4 * kPanelWidth + output % kPanelWidth) * 4 + input % 4;
}

constexpr int64_t tableRowBytes(int64_t width, WeightType type) {
  return ceilDiv(width * static_cast<int64_t>(type), 8) + kRowTrailerBytes;
}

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

// The instructions of a pointwise program. A truth value is 1 or 0, and any other number counts as true.
enum class Opcode : int64_t {
  // Leaves, whose one argument is a number
  Operand,  // that tensor operand; in an epilogue, 0 is the op's own result
  Channel,  // that row of the epilogue's `constants`
  Scalar,   // the float with those bits
  // One argument
  Negate,
  Abs,
  Sign,
  Floor,
  Ceil,
  Round,  // halves to even
  Trunc,
  Sqrt,
  Exp,
  Expm1,
  Log,
  Log1p,
  Sin,
  Cos,
  Tanh,
  Erf,
  Sigmoid,
  Silu,
  Gelu,
  GeluTanh,
  // Two arguments
  Add,
  Subtract,
  Multiply,
  Divide,
  Minimum,  // these two keep NaN
  Maximum,
  Power,
  Prelu,  // the first, times the second if it is negative
  Less,
  LessEqual,
  Equal,
  NotEqual,
  // Three arguments
  Where,
  Count,
};

[[gnu::always_inline]] constexpr int64_t arityOf(Opcode opcode) {
  return opcode < Opcode::Negate ? 0 : opcode < Opcode::Add ? 1 : opcode < Opcode::Where ? 2 : 3;
}

struct Instruction {
  Opcode opcode;
  int64_t arguments[3] = {};
};

constexpr int64_t kMaxInstructions = 64;
// The tensors that a program can read: in `pointwise`, and in an epilogue beside the op's own result.
constexpr int64_t kMaxPointwiseOperands = 6, kMaxEpilogueOperands = 2;

enum class PaddingMode : int64_t { Zeros, Reflect, Replicate, Circular, Count };

enum class Shuffling : int64_t { Pixels, PixelsToChannels, Channels, Count };

enum class Reduction : int64_t { Sum, Mean, Max, Min, Count };

enum class Norm : int64_t { None, Layer, Rms, Count };

enum class Resampling : int64_t {
  Max,
  Average,
  AverageInside,  // padding does not count
  Adaptive,
  Nearest,
  Linear,
  LinearAligned,  // the corner pixels' centres coincide
  NearestExact,
  Cubic,
  CubicAligned,
  LinearAntialiased,
  CubicAntialiased,
  Count,
};

enum class Masking : int64_t {
  // As scaled_dot_product_attention: true keeps, a float is added, and a fully masked row gives zeros.
  Fused,
  Add,
  Fill,  // true replaces the score
  Count,
};

enum class Cell : int64_t { Lstm, Gru, Tanh, Relu, Count };

[[gnu::always_inline]] constexpr int64_t gatesOf(Cell cell) {
  return cell == Cell::Lstm ? 4 : cell == Cell::Gru ? 3 : 1;
}

enum class BagMode : int64_t { Sum, Mean, Max, Count };

}  // namespace jitquant::runtime
