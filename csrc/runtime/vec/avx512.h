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

namespace jitquant::runtime {
namespace {

constexpr int kLanes = 16, kRegisters = 32;
#ifdef __AVX512VNNI__
constexpr int kMR = 6, kNRVectors = 4;
#else
constexpr int kMR = 8, kNRVectors = 2;  // a dot product needs registers of its own
#endif
constexpr int kActivationOffset = 0;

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

inline void narrow(uint8_t* to, Ints values) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_cvtepi32_epi8(__m512i(values)));
}

inline Ints widen(const uint8_t* from, int64_t count) {
  return Ints(_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8((1U << count) - 1, from)));
}

inline void narrow(uint8_t* to, Ints values, int64_t count) {
  _mm_mask_storeu_epi8(to, (1U << count) - 1, _mm512_cvtepi32_epi8(__m512i(values)));
}

template <int Count>
inline Ints toBytes(const Floats (&x)[Count]) {
  const auto halves = [&](int first) {
    return _mm512_packs_epi32(_mm512_cvtps_epi32(x[first]),
                              _mm512_cvtps_epi32(x[first + (first + 1 < Count)]));
  };
  const Ints order{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return Ints(
      _mm512_permutexvar_epi32(__m512i(order), _mm512_packus_epi16(halves(0), halves(Count > 2 ? 2 : 0))));
}

inline Ints toWords(const Ints (&values)[4]) {
  const __m512i bytes = _mm512_packus_epi16(_mm512_packs_epi32(__m512i(values[0]), __m512i(values[1])),
                                            _mm512_packs_epi32(__m512i(values[2]), __m512i(values[3])));
  return Ints(_mm512_shuffle_epi8(bytes, _mm512_set4_epi32(0x0f0b0703, 0x0e0a0602, 0x0d090501, 0x0c080400)));
}

inline Floats sqrt(Floats x) {
  return _mm512_sqrt_ps(x);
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
#define JITQUANT_HAS_DOT4
constexpr bool kHasDot4 = true;

inline Ints dot(Ints accumulators, Ints values, Ints weights) {
  // With the intrinsic, g++ 12 copies each accumulator to another register and back.
  asm("vpdpbusd %2, %1, %0" : "+v"(accumulators) : "v"(values), "v"(weights));
  return accumulators;
}

template <int Lines>
inline void interleave(const uint8_t* const (&lines)[4], int64_t offset, Ints (&words)[2]) {
  const auto line = [&](int i) {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(lines[i] + offset));
  };
  const __m512i upper = _mm512_inserti64x4(_mm512_castsi256_si512(line(0)), line(1), 1),
                third = _mm512_castsi256_si512(line(2)),
                lower = Lines == 4 ? _mm512_inserti64x4(third, line(3), 1) : third;
  const Ints order{0, 8, 16, 24, 1, 9, 17, 25, 2, 10, 18, 26, 3, 11, 19, 27};
  const __m512i transposed = _mm512_set4_epi32(0x0f0b0703, 0x0e0a0602, 0x0d090501, 0x0c080400);
  words[0] = Ints(_mm512_shuffle_epi8(_mm512_permutex2var_epi32(upper, __m512i(order), lower), transposed));
  words[1] =
      Ints(_mm512_shuffle_epi8(_mm512_permutex2var_epi32(upper, __m512i(order + 4), lower), transposed));
}
#else
constexpr bool kHasDot4 = false;

inline Ints dot(Ints accumulators, Ints values0, Ints weights0, Ints values1, Ints weights1) {
  const __m512i quads = _mm512_add_epi16(_mm512_maddubs_epi16(__m512i(values0), __m512i(weights0)),
                                         _mm512_maddubs_epi16(__m512i(values1), __m512i(weights1)));
  return accumulators + Ints(_mm512_madd_epi16(quads, _mm512_set1_epi16(1)));
}
#endif

}  // namespace
}  // namespace jitquant::runtime
