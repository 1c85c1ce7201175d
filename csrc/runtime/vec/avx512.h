// AVX-512, with or without VNNI.
#pragma once

// g++ 12 warns of the undefined vectors that its own intrinsics start from.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>

namespace {

constexpr int kLanes = 16, kRegisters = 32;
#ifdef __AVX512VNNI__
constexpr int kTileRows = 6, kTileVectors = 4;
#else
constexpr int kTileRows = 8, kTileVectors = 2;  // a dot product needs registers of its own
#endif
constexpr int kLevelOffset = 0;

using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

inline Ints loadBytes(const void* from, int64_t count) {
  return Ints(_mm512_maskz_loadu_epi8((1ULL << count) - 1, from));
}

inline void storeBytes(void* to, Ints bytes, int64_t count) {
  _mm512_mask_storeu_epi8(to, (1ULL << count) - 1, __m512i(bytes));
}

inline Ints widen(const uint8_t* from) {
  return Ints(_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}

inline void narrow(uint8_t* to, Ints levels) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_cvtepi32_epi8(__m512i(levels)));
}

inline Ints widen(const uint8_t* from, int64_t count) {
  return Ints(_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8((1U << count) - 1, from)));
}

inline void narrow(uint8_t* to, Ints levels, int64_t count) {
  _mm_mask_storeu_epi8(to, (1U << count) - 1, _mm512_cvtepi32_epi8(__m512i(levels)));
}

inline Floats max(Floats a, Floats b) {
  return _mm512_max_ps(a, b);
}
inline Floats min(Floats a, Floats b) {
  return _mm512_min_ps(a, b);
}
inline Ints nearest(Floats x) {
  return Ints(_mm512_cvtps_epi32(x));
}
inline Floats fma(Floats a, Floats b, Floats c) {
  return _mm512_fmadd_ps(a, b, c);
}
inline Floats roughQuotient(Floats a, Floats b) {
  return a * _mm512_rcp14_ps(b);
}

template <typename Curve>
inline Floats powerOfTwo(Floats x, Curve ofFraction) {
  return _mm512_scalef_ps(ofFraction(_mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)), x);
}

inline Floats zipLow(Floats a, Floats b) {
  return _mm512_permutex2var_ps(a, __m512i(Ints{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23}), b);
}

inline Floats zipHigh(Floats a, Floats b) {
  return _mm512_permutex2var_ps(
      a, __m512i(Ints{8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31}), b);
}

#ifdef __AVX512VNNI__
constexpr bool kDotsOnce = true;

inline Ints dot(Ints sums, Ints levels, Ints weights) {
  // With the intrinsic, g++ 12 copies each sum to another register and back.
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(levels), "v"(weights));
  return sums;
}
#else
constexpr bool kDotsOnce = false;

inline Ints dot(Ints sums, Ints levels0, Ints weights0, Ints levels1, Ints weights1) {
  const __m512i quads = _mm512_add_epi16(_mm512_maddubs_epi16(__m512i(levels0), __m512i(weights0)),
                                         _mm512_maddubs_epi16(__m512i(levels1), __m512i(weights1)));
  return sums + Ints(_mm512_madd_epi16(quads, _mm512_set1_epi16(1)));
}
#endif

}  // namespace
