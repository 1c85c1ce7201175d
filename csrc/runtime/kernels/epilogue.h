// The end of every kernel that makes rows of channels: the other operand, the activation, and the store.
#pragma once

#include "runtime/kernels/activations.h"
#include "runtime/kernels/tasks.h"

namespace jitquant::runtime {
namespace {

constexpr int64_t kColumnRows = 64;  // what a kernel gathers before it finishes them

// One vector of channels in some rows of the result.
struct Column {
  Floats* values;
  int64_t rows;
  int64_t channel, width;
  int64_t firstPlace;
  const int64_t* places = nullptr;  // if the rows do not follow each other

  int64_t placeOf(int64_t row) const { return places ? places[row] : firstPlace + row; }
};

// Calls `body(row, place, width)`. The usual case has a loop of its own.
template <typename Body>
inline void forRows(const Column column, Body body) {
  if (column.width == kLanes && !column.places) {
#pragma GCC unroll 2
    for (int64_t row = 0; row < column.rows; ++row) body(row, column.firstPlace + row, kLanes);
  } else {
    for (int64_t row = 0; row < column.rows; ++row) body(row, column.placeOf(row), column.width);
  }
}

// Sets each value to `merge(value, the source's value in its place)`.
template <typename Merge>
inline void mergeFrom(const Source& source, const Column& column, Merge merge) {
  Floats* values = column.values;
  const int64_t stride = source.stride;
  if (!source.grid.scales) {
    const float* data = static_cast<const float*>(source.data) + column.channel;
    return forRows(column, [=](int64_t row, int64_t place, int64_t width) {
      values[row] = merge(values + row, load(data + place * stride, width));
    });
  }
  const uint8_t* data = static_cast<const uint8_t*>(source.data) + column.channel;
  const Floats scale = load(source.grid.scales + column.channel, column.width),
               zeroPoint = load(source.grid.zeroPoints + column.channel, column.width);
  forRows(column, [=](int64_t row, int64_t place, int64_t width) {
    values[row] = merge(values + row, (load(data + place * stride, width) - zeroPoint) * scale);
  });
}

inline void activate(const Epilogue& epilogue, Floats* values, int64_t rows) {
  const auto apply = [=](auto function) {
#pragma GCC unroll 2
    for (int64_t row = 0; row < rows; ++row) values[row] = function(values[row]);
  };
  const Floats alpha = splat(epilogue.alpha), beta = splat(epilogue.beta);
  switch (epilogue.activation) {
    case Activation::Clamp:
      return apply([=](Floats x) { return clamp(x, alpha, beta); });
    case Activation::LeakyRelu:
      return apply([=](Floats x) { return x < 0 ? x * alpha : x; });
    case Activation::Silu:
      return apply([](Floats x) { return silu(x); });
    case Activation::Gelu:
      return apply([](Floats x) { return gelu(x); });
    case Activation::GeluTanh:
      return apply([](Floats x) { return geluTanh(x); });
    case Activation::Hardswish:
      return apply([](Floats x) { return x * hardsigmoid(x); });
    case Activation::Hardsigmoid:
      return apply([](Floats x) { return hardsigmoid(x); });
    case Activation::Sigmoid:
      return apply([](Floats x) { return sigmoid(x); });
    case Activation::Tanh:
      return apply([](Floats x) { return tanh(x); });
    default:
      return;
  }
}

inline void storePlanar(const Target& target, const Column& column) {
  for (int64_t row = 0; row < column.rows;) {
    const int64_t place = column.placeOf(row), image = place / target.plane, pixel = place % target.plane;
    float* first =
        static_cast<float*>(target.data) + (image * target.stride + column.channel) * target.plane + pixel;
    const int64_t run = column.places ? 1 : least(least(kLanes, column.rows - row), target.plane - pixel);
    if (run == 1) {
      for (int64_t lane = 0; lane < column.width; ++lane)
        first[lane * target.plane] = column.values[row][lane];
    } else {
      Floats square[kLanes];
      for (int64_t i = 0; i < kLanes; ++i) square[i] = column.values[row + least(i, run - 1)];
      transpose(square);
      for (int64_t lane = 0; lane < column.width; ++lane)
        store(first + lane * target.plane, square[lane], run);
    }
    row += run;
  }
}

// Rounds `sums * scale + bias` onto the target's grid, within the bounds of the clamp if there is one.
template <typename Sums>
inline void storeLevels(const Epilogue& epilogue, const Column& column, const Sums* sums, Floats scale,
                        Floats bias) {
  const Target& target = epilogue.target;
  const Floats steps = 1 / load(target.grid.scales + column.channel, column.width),
               zeroPoint = load(target.grid.zeroPoints + column.channel, column.width);
  Floats low = splat(0), high = splat(255);
  if (epilogue.activation == Activation::Clamp && epilogue.combine <= Combine::AddBefore) {
    const Floats lowest = min(max(fma(splat(epilogue.alpha), steps, zeroPoint), low), high);
    high = max(min(fma(splat(epilogue.beta), steps, zeroPoint), high), low);
    low = lowest;
  }
  scale *= steps;
  bias = fma(bias, steps, zeroPoint);
  uint8_t* data = static_cast<uint8_t*>(target.data) + column.channel;
  const int64_t stride = target.stride;
  forRows(column, [=](int64_t row, int64_t place, int64_t width) {
    store(data + place * stride, toLevels(fma(toFloats(sums[row]), scale, bias), low, high), width);
  });
}

inline bool onlyClamps(const Epilogue& epilogue) {
  return epilogue.activation <= Activation::Clamp && epilogue.combine <= Combine::AddBefore;
}

inline void finish(const Epilogue& epilogue, const Column& column) {
  const Target& target = epilogue.target;
  const auto add = [&] {
    mergeFrom(epilogue.other, column, [](const Floats* a, Floats b) { return *a + b; });
  };
  if (epilogue.combine == Combine::AddBefore) add();
  if (!target.grid.scales || !onlyClamps(epilogue)) activate(epilogue, column.values, column.rows);
  if (epilogue.combine == Combine::AddAfter) add();
  if (epilogue.combine == Combine::Multiply)
    mergeFrom(epilogue.other, column, [](const Floats* a, Floats b) { return *a * b; });

  if (target.grid.scales) return storeLevels(epilogue, column, column.values, splat(1), splat(0));
  if (target.plane > 1) return storePlanar(target, column);
  float* data = static_cast<float*>(target.data) + column.channel;
  forRows(column,
          [data, stride = target.stride, values = column.values](int64_t row, int64_t place, int64_t width) {
            store(data + place * stride, values[row], width);
          });
}

// The same for `(sums - shift) * scale + bias`. The sums may lie where the column's values do.
template <typename Sums>
inline void finishSums(const Epilogue& epilogue, const Column& column, const Sums* sums, Floats shift,
                       Floats scale, Floats bias) {
  if (epilogue.target.grid.scales && onlyClamps(epilogue) && epilogue.combine == Combine::None)
    return storeLevels(epilogue, column, sums, scale, fma(-shift, scale, bias));
  Floats* values = column.values;
#pragma GCC unroll 2
  for (int64_t row = 0, rows = column.rows; row < rows; ++row)
    values[row] = fma(toFloats(sums[row]) - shift, scale, bias);
  finish(epilogue, column);
}

}  // namespace
}  // namespace jitquant::runtime
