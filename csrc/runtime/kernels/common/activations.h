// The epilogue's activations. Each keeps NaN. Their errors are below 1e-4 of their argument, far less than a
// step of 8 bits.
#pragma once

#include "runtime/format.h"
#include "runtime/vec/vec.h"

namespace jitquant::runtime {
namespace {

constexpr float kLog2OfE = 1.44269504F;

// The polynomials here are minimax fits.
inline Floats exp2(Floats x) {
  return powerOfTwo(x, [](Floats f) {
    const Floats upper = fma(fma(f, splat(0.0134268475F), splat(0.052242212F)), f, splat(0.2412803277F));
    return fma(fma(upper, f, splat(0.6930448293F)), f, splat(1));
  });
}

inline Floats sigmoid(Floats x) {
  return 1 / (1 + exp2(x * -kLog2OfE));
}
inline Floats silu(Floats x) {
  return roughQuotient(x, 1 + exp2(x * -kLog2OfE));
}

inline Floats tanh(Floats x) {
  const Floats square = x * x;
  // Near zero the exponential would leave few digits.
  const Floats series = fma(x * square, fma(square, splat(2.F / 15), splat(-1.F / 3)), x);
  return square < 0.0625F ? series : 1 - 2 / (1 + exp2(x * (2 * kLog2OfE)));
}

// x times the sigmoid of an odd polynomial, which is kept in powers of two.
struct GeluCurve {
  float first, third, fifth;

  Floats operator()(Floats x) const {
    const Floats square = min(splat(36), x * x);
    return roughQuotient(x, 1 + exp2(x * fma(fma(square, splat(fifth), splat(third)), square, splat(first))));
  }
};

constexpr float kTanhGeluSlope = -2 * 0.79788456F * kLog2OfE;
constexpr GeluCurve kExactGelu{-2.301466F, -0.1065458F, 9.8471252e-4F},
    kTanhGelu{kTanhGeluSlope, kTanhGeluSlope * 0.044715F, 0};

inline Floats hardsigmoid(Floats x) {
  return clamp(fma(x, splat(1.F / 6), splat(0.5F)), splat(0), splat(1));
}

// Those that have no loop of their own.
inline Floats activated(Floats x, Activation activation) {
  if (activation == Activation::Hardsigmoid) return hardsigmoid(x);
  return activation == Activation::Sigmoid ? sigmoid(x) : tanh(x);
}

}  // namespace
}  // namespace jitquant::runtime
