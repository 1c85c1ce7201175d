// AVX2 with FMA, with or without VNNI.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace jitquant::runtime {
namespace {

constexpr int kLanes = 8, kRegisters = 16;
#ifdef __AVXVNNI__
constexpr int kMR = 5, kNRVectors = 2;
#else
constexpr int kMR = 3, kNRVectors = 2;
#endif
constexpr int kActivationOffset = 0;

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

inline Ints widen(const uint8_t* from) {
  return Ints(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
}

inline void narrow(uint8_t* to, Ints values) {
  const __m128i halves =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(values)), _mm256_extracti128_si256(__m256i(values), 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packus_epi16(halves, halves));
}

template <int Count>
inline Ints toBytes(const Floats (&x)[Count]) {
  const auto halves = [&](int first) {
    return _mm256_packs_epi32(_mm256_cvtps_epi32(x[first]),
                              _mm256_cvtps_epi32(x[first + (first + 1 < Count)]));
  };
  return Ints(_mm256_permutevar8x32_epi32(_mm256_packus_epi16(halves(0), halves(Count > 2 ? 2 : 0)),
                                          __m256i(Ints{0, 4, 1, 5, 2, 6, 3, 7})));
}

inline Floats sqrt(Floats x) {
  return _mm256_sqrt_ps(x);
}
inline Floats max(Floats a, Floats b) {
  return _mm256_max_ps(a, b);
}
inline Floats min(Floats a, Floats b) {
  return _mm256_min_ps(a, b);
}
inline Ints nearest(Floats x) {
  return Ints(_mm256_cvtps_epi32(x));
}
inline Floats floor(Floats x) {
  return _mm256_floor_ps(x);
}
inline Floats fma(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}

inline Floats zipLow(Floats a, Floats b) {
  return _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), 0x20);
}

inline Floats zipHigh(Floats a, Floats b) {
  return _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), 0x31);
}

#ifdef __AVXVNNI__
#ifndef JITQUANT_DOT_ENCODING
#define JITQUANT_DOT_ENCODING "vex"
#endif
#define JITQUANT_HAS_DOT4
constexpr bool kHasDot4 = true;

inline Ints dot(Ints accumulators, Ints values, Ints weights) {
  // With the intrinsic, g++ 12 copies each accumulator to another register and back.
  asm("%{" JITQUANT_DOT_ENCODING "%} vpdpbusd %2, %1, %0" : "+x"(accumulators) : "x"(values), "x"(weights));
  return accumulators;
}

template <int Lines>
inline void interleave(const uint8_t* const (&lines)[4], int64_t offset, Ints (&words)[2]) {
  const auto line = [&](int i) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(lines[i] + offset));
    return _mm256_permutevar8x32_epi32(_mm256_castsi128_si256(bytes), __m256i(Ints{0, 2, 0, 0, 1, 3}));
  };
  const __m256i upper = _mm256_unpacklo_epi8(line(0), line(1)),
                lower = _mm256_unpacklo_epi8(line(2), line(Lines - 1));
  words[0] = Ints(_mm256_unpacklo_epi16(upper, lower)), words[1] = Ints(_mm256_unpackhi_epi16(upper, lower));
}
#else
constexpr bool kHasDot4 = false;

inline Ints dot(Ints accumulators, Ints values0, Ints weights0, Ints values1, Ints weights1) {
  const __m256i quads = _mm256_add_epi16(_mm256_maddubs_epi16(__m256i(values0), __m256i(weights0)),
                                         _mm256_maddubs_epi16(__m256i(values1), __m256i(weights1)));
  return accumulators + Ints(_mm256_madd_epi16(quads, _mm256_set1_epi16(1)));
}
#endif

}  // namespace
}  // namespace jitquant::runtime

#include "runtime/vec/plain.h"
