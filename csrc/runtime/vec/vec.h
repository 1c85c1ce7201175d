// Vectors of kLanes floats or ints, in the instruction set that this file is compiled for. Each set defines:
//
//   loadBytes, storeBytes   fewer bytes than a vector has
//   widen, narrow           kLanes bytes, or fewer, to ints, and ints from 0 to 255 back
//   max, min                which give their second operand if either is NaN
//   nearest, fma, zipLow, zipHigh
//   roughQuotient           good to 14 bits
//   powerOfTwo              2^x, given the curve of 2^f for f from 0 to 1
//   dot                     adds to each lane the products of its eight levels and eight signed weights;
//                           if kDotsOnce, also of four, which may have any size
//
// Without VNNI, `dot` sums bytes 0 and 1 of both words in 16 bits, and likewise bytes 2 and 3. The packed
// weights leave room for that. Its levels must have kLevelOffset taken off, by `forDot`, unless they are
// below 128.
//
// All that the kernels define is in an unnamed namespace, and they use no templates of the standard library:
// the linker would otherwise pick one instruction set's copy for all.
#pragma once

#if defined(JITQUANT_PORTABLE)
#include "runtime/vec/portable.h"
#elif defined(__AVX512F__)
#include "runtime/vec/avx512.h"
#elif defined(__AVX2__)
#include "runtime/vec/avx2.h"
#else
#include "runtime/vec/neon.h"
#endif

#define JITQUANT_UNROLL _Pragma("GCC unroll 32")

namespace {

constexpr int64_t kVectorBytes = sizeof(Floats);
constexpr float kInfinity = __builtin_inff();

using Words = uint32_t __attribute__((vector_size(sizeof(Floats))));
using LooseInts = int32_t __attribute__((vector_size(sizeof(Floats)), aligned(1), may_alias));
using LooseWord = int32_t __attribute__((aligned(1), may_alias));

inline Floats splat(float x) {
  return x - Floats{};
}
inline Ints splatWord(const void* from) {
  return Ints{} + *static_cast<const LooseWord*>(from);
}
inline Floats toFloats(Ints x) {
  return __builtin_convertvector(x, Floats);
}
inline Floats toFloats(Floats x) {
  return x;
}
inline Floats abs(Floats x) {
  return Floats(Ints(x) & INT32_MAX);
}
inline Floats clamp(Floats x, Floats low, Floats high) {
  return min(high, max(low, x));
}  // keeps NaN
inline Ints forDot(Ints levels) {
  return Ints(Words(levels) ^ (kLevelOffset * 0x01010101U));
}

template <typename Sums>
  requires(kDotsOnce && sizeof(Sums) > 0)
inline Sums dot(Sums sums, Sums levels0, Sums weights0, Sums levels1, Sums weights1) {
  return dot(dot(sums, levels0, weights0), levels1, weights1);
}

inline Ints loadInts(const void* from) {
  return *static_cast<const LooseInts*>(from);
}
inline void storeInts(void* to, Ints x) {
  *static_cast<LooseInts*>(to) = x;
}

// These touch `count` elements, or kLanes if that is less. Lanes past them are loaded as zeros.

inline Floats load(const float* from, int64_t count = kLanes) {
  return Floats(count >= kLanes ? loadInts(from) : loadBytes(from, 4 * count));
}

inline Floats load(const uint8_t* from, int64_t count = kLanes) {
  return toFloats(count >= kLanes ? widen(from) : widen(from, count));
}

inline void store(float* to, Floats x, int64_t count = kLanes) {
  count >= kLanes ? storeInts(to, Ints(x)) : storeBytes(to, Ints(x), 4 * count);
}

inline void store(uint8_t* to, Ints levels, int64_t count = kLanes) {
  count >= kLanes ? narrow(to, levels) : narrow(to, levels, count);
}

// NaN becomes `low`.
inline Ints toLevels(Floats x, Floats low = splat(0), Floats high = splat(255)) {
  return nearest(min(max(x, low), high));
}

inline Floats laneNumbers() {
  static constexpr float kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kNumbers);
}

template <typename Operation>
inline float reduce(Floats x, Operation combine) {
  JITQUANT_UNROLL
  for (int width = 1; width < kLanes; width *= 2) x = combine(zipLow(x, x), zipHigh(x, x));
  return x[0];
}

inline float sumOf(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return a + b; });
}
inline float largestOf(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return max(a, b); });
}

inline void transpose(Floats (&square)[kLanes]) {
  JITQUANT_UNROLL
  for (int width = 1; width < kLanes; width *= 2) {
    Floats zipped[kLanes];
    JITQUANT_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = zipLow(square[i], square[i + kLanes / 2]);
      zipped[2 * i + 1] = zipHigh(square[i], square[i + kLanes / 2]);
    }
    JITQUANT_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = zipped[i];
  }
}

// Calls `body(start, count)` on the vectors of a row. All but the last are known to be whole.
template <typename Body>
inline void forVectors(int64_t width, Body body) {
  int64_t start = 0;
  for (; start + kLanes <= width; start += kLanes) body(start, kLanes);
  if (start < width) body(start, width - start);
}

}  // namespace
