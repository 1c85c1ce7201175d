// Vectors of kLanes floats or ints, in the ISA that this file is compiled for. Each ISA's header defines:
//
//   kMR, kNRVectors         the rows and vectors of the GEMM microkernel's tile
//   loadBytes, storeBytes   fewer bytes than a vector has
//   widen, narrow           kLanes bytes, or fewer, to ints, and ints from 0 to 255 back
//   toBytes                 rounds up to four vectors of at most 255 to bytes; NaN and negative values give 0
//   toWords                 four vectors of ints from 0 to 255 to the four bytes of each lane
//   max, min                which give their second operand if either is NaN
//   nearest, fma, sqrt, zipLow, zipHigh
//   roughQuotient           good to 14 bits
//   powerOfTwo              2^x, given the curve of 2^f for f from 0 to 1
//   dot                     adds to each lane the products of its eight uint8 values and eight int8 weights;
//                           if kHasDot4, also of four, which may have any size
//   interleave              if kHasDot4: 2 * kLanes bytes of 3 or 4 lines to a word for each position
//
// Without VNNI, `dot` adds the products of bytes 0 and 1 of both words in 16 bits, and likewise of bytes 2
// and 3. The packed weights leave room for that. Its values must have kActivationOffset taken off, by
// `forDot`, unless they are below 128.
//
// All that the kernels define is in an unnamed namespace, and they use no templates of the standard library:
// the linker would otherwise pick one ISA's copy for all.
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

namespace jitquant::runtime {
namespace {

constexpr int64_t kVectorBytes = sizeof(Floats);
constexpr float kInfinity = __builtin_inff();

using Words = uint32_t __attribute__((vector_size(sizeof(Floats))));
using Bytes = uint8_t __attribute__((vector_size(sizeof(Floats))));
// In an alias declaration, clang ignores an alignment that is lower than the type's.
typedef int32_t LooseInts __attribute__((vector_size(sizeof(Floats)), aligned(1), may_alias));
typedef Floats LooseFloats __attribute__((aligned(4)));
typedef int32_t LooseWord __attribute__((aligned(1), may_alias));
using LooseFloat = float __attribute__((may_alias));

constexpr int64_t min(int64_t a, int64_t b) {
  return a < b ? a : b;
}
constexpr int64_t max(int64_t a, int64_t b) {
  return a > b ? a : b;
}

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
// Keeps NaN.
inline Floats clamp(Floats x, Floats low, Floats high) {
  return min(high, max(low, x));
}
inline Ints forDot(Ints values) {
  return Ints(Words(values) ^ (kActivationOffset * 0x01010101U));
}

template <typename Accumulators>
  requires(kHasDot4 && sizeof(Accumulators) > 0)
inline Accumulators dot(Accumulators accumulators, Accumulators values0, Accumulators weights0,
                        Accumulators values1, Accumulators weights1) {
  return dot(dot(accumulators, values0, weights0), values1, weights1);
}

inline Ints loadInts(const void* from) {
  return *static_cast<const LooseInts*>(from);
}
inline void storeInts(void* to, Ints x) {
  *static_cast<LooseInts*>(to) = x;
}

// Without the assembly, g++ takes a function that only prefetches for pure, and deletes its calls.
inline void prefetchToL1(const void* address) {
  __builtin_prefetch(address);
  asm volatile("");
}
inline void prefetchToL2(const void* address) {
  __builtin_prefetch(address, 0, 2);
  asm volatile("");
}

// For short copies, which a call of memcpy would take longer for.
inline void copyBytes(uint8_t* to, const uint8_t* from, int64_t count) {
  int64_t done = 0;
  for (; done + kVectorBytes <= count; done += kVectorBytes) storeInts(to + done, loadInts(from + done));
  if (done < count) storeBytes(to + done, loadBytes(from + done, count - done), count - done);
}

// These touch `count` elements, or kLanes if that is less. Lanes past them are loaded as zeros.

inline Floats load(const float* from, int64_t count = kLanes) {
  return Floats(count >= kLanes ? loadInts(from) : loadBytes(from, 4 * count));
}

inline Ints loadWidened(const uint8_t* from, int64_t count = kLanes) {
  return count >= kLanes ? widen(from) : widen(from, count);
}

inline Floats load(const uint8_t* from, int64_t count = kLanes) {
  return toFloats(loadWidened(from, count));
}

inline void store(float* to, Floats x, int64_t count = kLanes) {
  count >= kLanes ? storeInts(to, Ints(x)) : storeBytes(to, Ints(x), 4 * count);
}

// To an aligned vector, past the caches where the ISA can: the line is then not read first. Other threads see
// such stores after `finishStreaming`.
inline void storeStreaming(float* to, Floats x) {
#if defined(JITQUANT_PORTABLE) || !defined(__AVX2__)
  store(to, x);
#elif defined(__AVX512F__)
  _mm512_stream_ps(to, x);
#else
  _mm256_stream_ps(to, x);
#endif
}

inline void finishStreaming() {
#if !defined(JITQUANT_PORTABLE) && defined(__AVX2__)
  _mm_sfence();
#endif
}

inline void store(uint8_t* to, Ints values, int64_t count = kLanes) {
  count >= kLanes ? narrow(to, values) : narrow(to, values, count);
}

// The first `count` bytes, where those of `Vectors` whole vectors are the most likely.
template <int Vectors>
inline void storeQuantized(uint8_t* to, Ints bytes, int64_t count) {
  if (Vectors == 3 || count < Vectors * kLanes) return storeBytes(to, bytes, count);
  __builtin_memcpy(to, &bytes, Vectors * kLanes);
}

// NaN becomes `low`.
inline Ints toQuantized(Floats x, Floats low = splat(0), Floats high = splat(255)) {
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

// Lane i of the result is what `reduce` gives for vector i.
template <typename Operation>
inline Floats reduceEach(const Floats* vectors, Operation combine) {
  Floats halves[kLanes / 2];
  JITQUANT_UNROLL
  for (int half = kLanes / 2; half > 0; half /= 2, vectors = halves) {
    JITQUANT_UNROLL
    for (int i = 0; i < half; ++i)
      halves[i] = combine(zipLow(vectors[i], vectors[i + half]), zipHigh(vectors[i], vectors[i + half]));
  }
  return halves[0];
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

template <int Value>
struct Constant {
  static constexpr int value = Value;
};

// Calls `body` with `count`, which is from 1 to Max, as a type.
template <int Max, typename Body>
inline void withConstant(int64_t count, Body body) {
  if constexpr (Max > 1) {
    if (count < Max) return withConstant<Max - 1>(count, body);
  }
  body(Constant<Max>());
}

// Calls `body(start, count)` on the vectors of a row. All but the last are known to be whole.
template <typename Body>
inline void forVectors(int64_t width, Body body) {
  int64_t start = 0;
  for (; start + kLanes <= width; start += kLanes) body(start, kLanes);
  if (start < width) body(start, width - start);
}

}  // namespace
}  // namespace jitquant::runtime
