// Any little-endian CPU, in the compiler's own vectors.
#pragma once

#include <cstdint>

namespace jitquant::runtime {
namespace {

constexpr int kLanes = 4, kRegisters = 16;
constexpr int kMR = 2, kNRVectors = 2;
constexpr int kActivationOffset = 0;

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

inline Ints widen(const uint8_t* from) {
  return Ints{from[0], from[1], from[2], from[3]};
}

inline void narrow(uint8_t* to, Ints values) {
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = static_cast<uint8_t>(values[lane]);
}

inline Floats sqrt(Floats x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}
inline Floats max(Floats a, Floats b) {
  return a > b ? a : b;
}
inline Floats min(Floats a, Floats b) {
  return a < b ? a : b;
}

// A float of this size has no bits left for a fraction.
constexpr float kWholeNumbers = 3 << 22;

inline Ints nearest(Floats x) {
  return (Ints(x + kWholeNumbers) & 0x7fffff) - (1 << 22);
}

template <int Count>
inline Ints toBytes(const Floats (&x)[Count]) {
  Ints bytes{};
  for (int i = 0; i < Count; ++i)
    narrow(reinterpret_cast<uint8_t*>(&bytes) + i * kLanes, nearest(max(x[i], Floats{})));
  return bytes;
}

inline Floats floor(Floats x) {
  const Floats whole = x + kWholeNumbers - kWholeNumbers;
  return whole > x ? whole - 1 : whole;
}

inline Floats fma(Floats a, Floats b, Floats c) {
  return a * b + c;
}
inline Floats zipLow(Floats a, Floats b) {
  return Floats{a[0], b[0], a[1], b[1]};
}
inline Floats zipHigh(Floats a, Floats b) {
  return Floats{a[2], b[2], a[3], b[3]};
}

constexpr bool kHasDot4 = false;

inline Ints dot(Ints accumulators, Ints values0, Ints weights0, Ints values1, Ints weights1) {
  using Halves = uint16_t __attribute__((vector_size(16)));
  using SignedHalves = int16_t __attribute__((vector_size(16)));
  using Words = uint32_t __attribute__((vector_size(16)));
  const auto pairs = [](Halves values, Halves weights) {
    return (values & 0xff) * Halves(SignedHalves(weights << 8) >> 8) +
           (values >> 8) * Halves(SignedHalves(weights) >> 8);
  };
  const Words quads =
      Words(pairs(Halves(values0), Halves(weights0)) + pairs(Halves(values1), Halves(weights1)));
  return accumulators + (Ints(quads << 16) >> 16) + (Ints(quads) >> 16);
}

}  // namespace
}  // namespace jitquant::runtime

#include "runtime/vec/plain.h"
