// The end of every kernel that makes rows of channels, in one pass: scale and bias, the other operand, the
// activation, and the store.
#pragma once

#include "runtime/kernels/activations.h"
#include "runtime/kernels/rows.h"

namespace jitquant::runtime {
namespace {

constexpr int64_t kColumnRows = 64;  // what a kernel gathers before it finishes them

// What a column holds. The rows of `RangedInts` each have a range of their own.
enum class Elements { Ints, RangedInts, Floats, Levels };

// One vector of channels in some rows of the result.
struct Column {
  const void* elements;
  int64_t rows, firstPlace;
  int64_t stride = kVectorBytes;    // of the elements, in bytes
  const int64_t* places = nullptr;  // if the rows do not follow each other
  const RowRange* ranges = nullptr;

  int64_t placeOf(int64_t row) const { return places ? places[row] : firstPlace + row; }

  Column part(int64_t first, int64_t count) const {
    return {static_cast<const uint8_t*>(elements) + first * stride,
            count,
            firstPlace + first,
            stride,
            places ? places + first : nullptr,
            ranges ? ranges + first : nullptr};
  }
};

// value = element * scale + bias
struct Affine {
  Floats scale = splat(1), bias = {};
};

inline Affine affineOf(const ChannelGrid& grid, int64_t channel, int64_t width) {
  if (!grid.scales) return {};
  const Floats scale = load(grid.scales + channel, width);
  return {scale, -load(grid.zeroPoints + channel, width) * scale};
}

// The same for the sums of a row that has a range of its own, whose zero point meets the `weightSums`.
inline Floats rescaled(Floats sums, const RowRange& range, Floats weightSums, const Affine& affine) {
  if (kLevelOffset != 0) sums = fma(splat(kLevelOffset), weightSums, sums);
  return fma(fma(splat(range.zeroPoint), -weightSums, sums) * affine.scale, splat(range.scale), affine.bias);
}

// Finishes one vector of channels at a time. Which loop does that depends on nothing but the epilogue and the
// channels, so a row's result does not depend on its place.
class Finisher {
 public:
  Finisher() = default;

  Finisher(const Epilogue& epilogue, Elements elements, bool isScattered = false) : epilogue_(&epilogue) {
    const Activation activation = epilogue.activation;
    const Curve curve = activation <= Activation::Clamp                                        ? Curve::Clamp
                        : activation == Activation::Silu                                       ? Curve::Silu
                        : activation == Activation::Gelu || activation == Activation::GeluTanh ? Curve::Gelu
                                                                                               : Curve::Other;
    withConstant<4>(static_cast<int>(elements) + 1, [&](auto e) {
      withConstant<4>(static_cast<int>(curve) + 1, [&](auto c) {
        withConstant<2>(epilogue.target.grid.scales ? 2 : 1, [&](auto rounds) {
          plain_ = loop<Elements(e.value - 1), Curve(c.value - 1), rounds.value == 2, true>;
          general_ = loop<Elements(e.value - 1), Curve(c.value - 1), rounds.value == 2, false>;
        });
      });
    });
    if (isScattered || epilogue.combine != Combine::None || epilogue.target.plane > 1) plain_ = nullptr;
    low_ = splat(activation == Activation::Clamp ? epilogue.alpha : -kInfinity);
    high_ = splat(activation == Activation::Clamp ? epilogue.beta : kInfinity);
  }

  void select(int64_t channel, int64_t width, Affine affine, Floats weightSums = Floats{}) {
    channel_ = channel, width_ = width, affine_ = affine, weightSums_ = weightSums;
    isPlain_ = plain_ && width == kLanes;
    if (epilogue_->combine != Combine::None) other_ = affineOf(epilogue_->other.grid, channel, width);
    const ChannelGrid& grid = epilogue_->target.grid;
    if (!grid.scales) return;
    toLevels_ = {1 / load(grid.scales + channel, width), load(grid.zeroPoints + channel, width)};
    if (!isPlain_ || epilogue_->activation > Activation::Clamp) return;
    // A clamp commutes with the rounding, so one product and one pair of bounds do for both.
    affine_ = {affine.scale * toLevels_.scale, fma(affine.bias, toLevels_.scale, toLevels_.bias)};
    lowest_ = min(max(fma(low_, toLevels_.scale, toLevels_.bias), splat(0)), splat(255));
    highest_ = max(min(fma(high_, toLevels_.scale, toLevels_.bias), splat(255)), splat(0));
  }

  void finish(const Column& column) const {
    if (epilogue_->target.plane > 1) return finishPlanar(column);
    (isPlain_ ? plain_ : general_)(*this, column, nullptr);
  }

 private:
  enum class Curve { Clamp, Silu, Gelu, Other };
  using Loop = void (*)(const Finisher&, const Column&, Floats* buffer);

  // A plain loop has whole vectors in adjoining rows, and no other operand. Given a buffer, the general one
  // fills that in place of the target.
  template <Elements E, Curve C, bool Rounds, bool IsPlain>
  static void loop(const Finisher& self, const Column& given, Floats* buffer) {
    // Copies, since a store of bytes could change anything else as far as the compiler knows.
    const Column column = given;
    const Epilogue epilogue = *self.epilogue_;
    const Affine affine = self.affine_, other = self.other_, levels = self.toLevels_;
    constexpr bool kIsFolded = IsPlain && Rounds && C == Curve::Clamp;
    const Floats weightSums = self.weightSums_, low = kIsFolded ? self.lowest_ : self.low_,
                 high = kIsFolded ? self.highest_ : self.high_;
    const GeluCurve gelu = epilogue.activation == Activation::Gelu ? kExactGelu : kTanhGelu;
    const int64_t channel = self.channel_, width = IsPlain ? kLanes : self.width_;
    const auto* elements = static_cast<const uint8_t*>(column.elements);
#pragma GCC unroll 2
    for (int64_t row = 0; row < column.rows; ++row, elements += column.stride) {
      const int64_t place = IsPlain ? column.firstPlace + row : column.placeOf(row);
      Floats x = E == Elements::Levels   ? load(elements, width)
                 : E == Elements::Floats ? load(reinterpret_cast<const float*>(elements), width)
                                         : toFloats(loadInts(elements));
      x = E == Elements::RangedInts ? rescaled(x, column.ranges[row], weightSums, affine)
                                    : fma(x, affine.scale, affine.bias);
      Floats y{};
      if (!IsPlain && epilogue.combine != Combine::None) {
        const int64_t at = place * epilogue.other.stride + channel;
        y = epilogue.other.grid.scales
                ? fma(load(static_cast<const uint8_t*>(epilogue.other.data) + at, width), other.scale,
                      other.bias)
                : load(static_cast<const float*>(epilogue.other.data) + at, width);
        if (epilogue.combine == Combine::AddBefore) x += y;
      }
      if (C == Curve::Clamp && !kIsFolded) x = clamp(x, low, high);
      if (C == Curve::Silu) x = silu(x);
      if (C == Curve::Gelu) x = gelu(x);
      if (C == Curve::Other) x = activated(x, epilogue.activation, epilogue.alpha);
      if (!IsPlain && epilogue.combine > Combine::AddBefore)
        x = epilogue.combine == Combine::Multiply ? x * y : x + y;

      const int64_t at = place * epilogue.target.stride + channel;
      if (Rounds) {
        store(static_cast<uint8_t*>(epilogue.target.data) + at,
              kIsFolded ? toLevels(x, low, high) : toLevels(fma(x, levels.scale, levels.bias)), width);
      } else if (!IsPlain && buffer) {
        buffer[row] = x;
      } else {
        store(static_cast<float*>(epilogue.target.data) + at, x, width);
      }
    }
  }

  [[gnu::noinline]] void finishPlanar(const Column& column) const {
    const Target& target = epilogue_->target;
    for (int64_t row = 0, run; row < column.rows; row += run) {
      const int64_t place = column.placeOf(row), image = place / target.plane, pixel = place % target.plane;
      float* first =
          static_cast<float*>(target.data) + (image * target.stride + channel_) * target.plane + pixel;
      run = column.places ? 1 : least(least(kLanes, column.rows - row), target.plane - pixel);
      Floats square[kLanes];
      general_(*this, column.part(row, run), square);
      if (run == 1) {
        for (int64_t lane = 0; lane < width_; ++lane) first[lane * target.plane] = square[0][lane];
        continue;
      }
      for (int64_t i = run; i < kLanes; ++i) square[i] = Floats{};
      transpose(square);
      for (int64_t lane = 0; lane < width_; ++lane) store(first + lane * target.plane, square[lane], run);
    }
  }

  const Epilogue* epilogue_ = nullptr;
  Loop plain_ = nullptr, general_ = nullptr;
  bool isPlain_ = false;
  int64_t channel_ = 0, width_ = 0;
  Affine affine_, other_, toLevels_;
  Floats weightSums_{}, low_{}, high_{}, lowest_{}, highest_{};
};

// From the sums of a layer whose input has a grid, or is float. `offset` has been taken off each level.
inline Affine affineOf(const Weights& weights, int64_t channel, int64_t width, int offset) {
  const auto row = [&](ChannelRow which) {
    return load(weights.channels + which * weights.channelStride + channel, width);
  };
  const Floats shift = offset ? row(kShiftRow) - static_cast<float>(offset) * row(kSumRow) : row(kShiftRow);
  return {row(kScaleRow), fma(-shift, row(kScaleRow), row(kBiasRow))};
}

}  // namespace
}  // namespace jitquant::runtime
