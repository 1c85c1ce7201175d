// The functions of pointwise programs, to about the precision of float32. Each treats NaN, infinities and
// arguments outside its domain as torch does.
#pragma once

#include "runtime/kernels/common/activations.h"

namespace jitquant::runtime {
namespace {

constexpr float kNan = __builtin_nanf("");
// ln 2 in two parts, of which the first has so few bits that its multiples are exact.
constexpr float kLn2High = 45426.F / 65536, kLn2Low = 1.42860682e-6F;

// c0 + c1 * x + c2 * x^2 + ...
template <typename... Higher>
inline Floats polynomial(Floats x, float c0, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(c0);
  } else {
    return fma(polynomial(x, higher...), x, splat(c0));
  }
}

inline Floats withSignOf(Floats sign, Floats magnitude) {
  return Floats(Ints(magnitude) | (Ints(sign) & INT32_MIN));
}

inline Floats roundToEven(Floats x) {
  constexpr float kNoFraction = 1 << 23;
  const Floats size = abs(x);
  return size < kNoFraction ? withSignOf(x, size + kNoFraction - kNoFraction) : x;
}

inline Floats roundDown(Floats x) {
  const Floats whole = roundToEven(x);
  return whole > x ? whole - 1 : whole;
}

// The Taylor series, for an argument of at most ln(2) / 2.
inline Floats expm1NearZero(Floats x) {
  return fma(x * x, polynomial(x, 1.F / 2, 1.F / 6, 1.F / 24, 1.F / 120, 1.F / 720, 1.F / 5040), x);
}

inline Floats exp(Floats x) {
  x = clamp(x, splat(-105), splat(89));
  const Floats exponent = roundToEven(x * kLog2OfE);
  const Floats rest = fma(exponent, splat(-kLn2Low), fma(exponent, splat(-kLn2High), x));
  // The largest floats have an exponent that `powerOfTwo` takes for infinity.
  return powerOfTwo(exponent - 1, [=](Floats) { return fma(expm1NearZero(rest), splat(2), splat(2)); });
}

inline Floats expm1(Floats x) {
  return abs(x) < 0.34F ? expm1NearZero(x) : exp(x) - 1;
}

// With x = m * 2^e and m near 1, ln m is twice the atanh of (m - 1) / (m + 1).
inline Floats log(Floats x) {
  constexpr int32_t kBitsOfHalfRoot2 = 0x3f3504f3;
  const auto isSubnormal = x < __FLT_MIN__;
  const Words bits = Words(isSubnormal ? x * (1 << 24) : x);
  const Ints shift = Ints(bits - kBitsOfHalfRoot2) >> 23;
  const Floats mantissa = Floats(bits - (Words(shift) << 23)),
               exponent = toFloats(shift) - (isSubnormal ? splat(24) : Floats{});
  const Floats ratio = (mantissa - 1) / (mantissa + 1);
  const Floats series = ratio * polynomial(ratio * ratio, 2.F, 2.F / 3, 2.F / 5, 2.F / 7, 2.F / 9);
  const Floats result = fma(exponent, splat(kLn2High), fma(exponent, splat(kLn2Low), series));
  return x > 0 ? (x < kInfinity ? result : x) : x == 0 ? splat(-kInfinity) : splat(kNan);
}

// The quotient undoes the rounding of 1 + x.
inline Floats log1p(Floats x) {
  const Floats sum = 1 + x;
  return sum == 1 ? x : sum == kInfinity ? x : log(sum) * (x / (sum - 1));
}

inline Floats exactTanh(Floats x) {
  const Floats grown = expm1(2 * min(splat(10), abs(x)));
  return withSignOf(x, grown / (grown + 2));
}

// The Taylor series near zero, and elsewhere formula 7.1.26 of Abramowitz and Stegun.
inline Floats erf(Floats x) {
  const Floats square = x * x, t = 1 / fma(abs(x), splat(0.3275911F), splat(1));
  const Floats series =
      x * 1.12837917F * polynomial(square, 1.F, -1.F / 3, 1.F / 10, -1.F / 42, 1.F / 216, -1.F / 1320);
  const Floats tail =
      t * polynomial(t, 0.254829592F, -0.284496736F, 1.421413741F, -1.453152027F, 1.061405429F);
  return square < 0.25F ? series : withSignOf(x, 1 - tail * exp(-square));
}

// sin(x + QuarterTurns * pi / 2)
template <int QuarterTurns>
inline Floats sine(Floats x) {
  // Up to this size, the multiples of the first two parts of pi / 2 are exact.
  constexpr float kMaxReduced = 8192, kParts[] = {201.F / 128, 2029.F / (1 << 22), 7.5497901e-8F};
  Floats rest = abs(x) <= kMaxReduced ? x : Floats{};
  const Floats turns = roundToEven(rest * 0.63661977F);
  for (const float part : kParts) rest = fma(turns, splat(-part), rest);
  const Floats square = rest * rest;
  const Ints quadrant = nearest(turns) + QuarterTurns;
  const Floats size = (quadrant & 1) != 0
                          ? polynomial(square, 1.F, -1.F / 2, 1.F / 24, -1.F / 720, 1.F / 40320)
                          : rest * polynomial(square, 1.F, -1.F / 6, 1.F / 120, -1.F / 5040, 1.F / 362880);
  Floats result = (quadrant & 2) != 0 ? -size : size;
  if (sumOf(abs(x) <= kMaxReduced ? Floats{} : splat(1)) == 0) return result;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (!(__builtin_fabsf(x[lane]) <= kMaxReduced))
      result[lane] = QuarterTurns ? __builtin_cosf(x[lane]) : __builtin_sinf(x[lane]);
  }
  return result;
}

// The C library takes the cases in which exp(y * ln x) is undefined or loses digits.
inline Floats power(Floats x, Floats y) {
  const Floats logarithm = y * log(x);
  Floats result = exp(logarithm);
  if (sumOf(abs(logarithm) < 16 ? Floats{} : splat(1)) == 0) return result;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (!(__builtin_fabsf(logarithm[lane]) < 16)) result[lane] = __builtin_powf(x[lane], y[lane]);
  }
  return result;
}

}  // namespace
}  // namespace jitquant::runtime
