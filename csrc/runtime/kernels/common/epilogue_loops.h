// The inner loops of the epilogue: from a tile's elements, through the other operand and the activation, to
// floats or requantized values. They keep all that in registers, and store up to a cache line a row.
#pragma once

#include "runtime/kernels/common/activations.h"
#include "runtime/kernels/common/quantize_rows.h"
#include "runtime/kernels/common/strided.h"

namespace jitquant::runtime {
namespace {

// What a tile holds. The rows of Int32PerRow each have qparams of their own.
enum class TileType { Int32, Int32PerRow, Float, UInt8 };

// The activations that have loops of their own.
enum class Curve { Clamp, Leaky, Silu, Gelu, Hardswish, Other };

// A clamp commutes with requantizing, so with Folded one product and one pair of bounds do for both.
enum class Store { Float, Requantized, Folded };

// The constants of one vector of channels.
struct ChannelVector {
  Affine affine;        // from the tile's elements
  Floats weightSums;    // meet the zero point of a row
  Affine other;         // from the other operand's elements
  Affine requantizing;  // to the output's elements
  Floats low, high;     // of the clamp
  Floats slope;         // of a LeakyReLU or a PReLU
};

// One call of a loop. Strides count bytes.
struct EpiloguePass {
  int64_t rows, lanes;
  const uint8_t* input;
  int64_t inputStride;
  const RowQParams* rowQParams;
  uint8_t* output;
  int64_t outputStride;
  Activation activation = Activation::None;
  Combine combine = Combine::None;
  const uint8_t* other = nullptr;
  int64_t otherStride = 0;
  bool otherIsQuantized = false;
};

// Dequantizes the accumulators of a row that has qparams of its own.
inline Floats dequantizeRow(Floats accumulators, const RowQParams& row, Floats weightSums,
                            const Affine& affine) {
  if (kActivationOffset != 0) accumulators = fma(splat(kActivationOffset), weightSums, accumulators);
  return fma(fma(splat(row.zeroPoint), -weightSums, accumulators) * affine.scale, splat(row.scale),
             affine.bias);
}

// Works on `Whole` vectors of channels, or if that is 0, on `pass.lanes` channels of one.
template <TileType T, Curve C, Store S, int Whole>
[[gnu::flatten]] void epilogueLoop(const ChannelVector* given, const EpiloguePass& givenPass) {
  constexpr int kVectors = max(1, Whole);
  // Copies, since a store of bytes could change anything else as far as the compiler knows.
  EpiloguePass pass = givenPass;
  ChannelVector channels[kVectors];
  JITQUANT_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    channels[v].affine = given[v].affine;
    if (T == TileType::Int32PerRow) channels[v].weightSums = given[v].weightSums;
    if (S == Store::Requantized) channels[v].requantizing = given[v].requantizing;
    if (C == Curve::Leaky) channels[v].slope = given[v].slope;
    if (C == Curve::Clamp) channels[v].low = given[S == Store::Folded ? v : 0].low;
    if (C == Curve::Clamp) channels[v].high = given[S == Store::Folded ? v : 0].high;
  }
  const GeluCurve gelu = pass.activation == Activation::Gelu ? kExactGelu : kTanhGelu;
  const int64_t lanes = Whole ? kLanes : pass.lanes;
  const Combine combine = S == Store::Folded ? Combine::None : pass.combine;
  for (int64_t row = 0; row < pass.rows;
       ++row, pass.input += pass.inputStride, pass.output += pass.outputStride) {
    Floats x[kVectors], y[kVectors] = {};
    const auto each = [&](auto body) {
      JITQUANT_UNROLL
      for (int v = 0; v < kVectors; ++v) body(v);
    };
    each([&](int v) {
      x[v] = T == TileType::UInt8   ? load(pass.input + v * kLanes, lanes)
             : T == TileType::Float ? load(reinterpret_cast<const float*>(pass.input) + v * kLanes, lanes)
                                    : toFloats(loadInts(pass.input + v * kVectorBytes));
      x[v] = T == TileType::Int32PerRow
                 ? dequantizeRow(x[v], pass.rowQParams[row], channels[v].weightSums, channels[v].affine)
                 : fma(x[v], channels[v].affine.scale, channels[v].affine.bias);
    });
    if (combine != Combine::None) {
      const uint8_t* other = pass.other + row * pass.otherStride;
      if (pass.otherIsQuantized) {
        each([&](int v) {
          y[v] = fma(load(other + v * kLanes, lanes), given[v].other.scale, given[v].other.bias);
        });
      } else {
        each([&](int v) { y[v] = load(reinterpret_cast<const float*>(other) + v * kLanes, lanes); });
      }
      if (combine == Combine::AddBefore) each([&](int v) { x[v] += y[v]; });
    }
    each([&](int v) {
      if (C == Curve::Clamp && S != Store::Folded) x[v] = clamp(x[v], channels[v].low, channels[v].high);
      if (C == Curve::Leaky) x[v] = x[v] < 0 ? x[v] * channels[v].slope : x[v];
      if (C == Curve::Hardswish) x[v] *= hardsigmoid(x[v]);
      if (C == Curve::Silu) x[v] = silu(x[v]);
      if (C == Curve::Gelu) x[v] = gelu(x[v]);
      if (C == Curve::Other) x[v] = activated(x[v], pass.activation);
    });
    if (combine == Combine::AddAfter) each([&](int v) { x[v] += y[v]; });
    if (combine == Combine::Multiply) each([&](int v) { x[v] *= y[v]; });

    if constexpr (S == Store::Float) {
      each([&](int v) { store(reinterpret_cast<float*>(pass.output) + v * kLanes, x[v], lanes); });
    } else {
      each([&](int v) {
        const ChannelVector& own = channels[v];
        x[v] = S == Store::Folded ? min(max(x[v], own.low), own.high)
                                  : min(splat(255), fma(x[v], own.requantizing.scale, own.requantizing.bias));
      });
      storeQuantized<kVectors>(pass.output, toBytes(x), kVectors * lanes);
    }
  }
}

using EpilogueLoop = void (*)(const ChannelVector*, const EpiloguePass&);

// The loops for part of a vector, and for 1, 2 and 4 whole ones. The rarer activations lack the last two,
// which would only make the library larger.
struct EpilogueLoops {
  EpilogueLoop partial, one, two, four;
};

template <TileType T, Curve C, Store S>
constexpr EpilogueLoops epilogueLoopsOf() {
  EpilogueLoops loops{epilogueLoop<T, C, S, 0>, epilogueLoop<T, C, S, 1>, nullptr, nullptr};
  if constexpr (C != Curve::Other)
    loops.two = epilogueLoop<T, C, S, 2>, loops.four = epilogueLoop<T, C, S, 4>;
  return loops;
}

inline Curve curveOf(Activation activation) {
  if (activation <= Activation::Clamp) return Curve::Clamp;
  if (activation == Activation::LeakyRelu) return Curve::Leaky;
  if (activation == Activation::Silu) return Curve::Silu;
  if (activation == Activation::Gelu || activation == Activation::GeluTanh) return Curve::Gelu;
  return activation == Activation::Hardswish ? Curve::Hardswish : Curve::Other;
}

inline EpilogueLoops epilogueLoopsFor(TileType type, Activation activation, Store store) {
  const Curve curve = curveOf(activation);
  EpilogueLoops loops{};
  withConstant<4>(static_cast<int>(type) + 1, [&](auto t) {
    constexpr auto kType = TileType(t.value - 1);
    if (store == Store::Folded) return void(loops = epilogueLoopsOf<kType, Curve::Clamp, Store::Folded>());
    withConstant<6>(static_cast<int>(curve) + 1, [&](auto c) {
      loops = store == Store::Float ? epilogueLoopsOf<kType, Curve(c.value - 1), Store::Float>()
                                    : epilogueLoopsOf<kType, Curve(c.value - 1), Store::Requantized>();
    });
  });
  return loops;
}

}  // namespace
}  // namespace jitquant::runtime
