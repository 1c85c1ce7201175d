// AVX2 with FMA, with or without VNNI.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace {

constexpr int kLanes = 8, kRegisters = 16;
#ifdef __AVXVNNI__
constexpr int kTileRows = 5, kTileVectors = 2;
#else
constexpr int kTileRows = 3, kTileVectors = 2;
#endif
constexpr int kLevelOffset = 0;

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

inline Ints widen(const uint8_t* from) {
  return Ints(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
}

inline void narrow(uint8_t* to, Ints levels) {
  const __m128i halves =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(levels)), _mm256_extracti128_si256(__m256i(levels), 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packus_epi16(halves, halves));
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
constexpr bool kDotsOnce = true;

inline Ints dot(Ints sums, Ints levels, Ints weights) {
  // With the intrinsic, g++ 12 copies each sum to another register and back.
  asm("%{" JITQUANT_DOT_ENCODING "%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(levels), "x"(weights));
  return sums;
}
#else
constexpr bool kDotsOnce = false;

inline Ints dot(Ints sums, Ints levels0, Ints weights0, Ints levels1, Ints weights1) {
  const __m256i quads = _mm256_add_epi16(_mm256_maddubs_epi16(__m256i(levels0), __m256i(weights0)),
                                         _mm256_maddubs_epi16(__m256i(levels1), __m256i(weights1)));
  return sums + Ints(_mm256_madd_epi16(quads, _mm256_set1_epi16(1)));
}
#endif

}  // namespace

#include "runtime/vec/plain.h"
