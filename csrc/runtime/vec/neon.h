// Arm NEON: plain, with dot products, or with i8mm.
#pragma once

#include <arm_neon.h>

#include <cstdint>

namespace jitquant::runtime {
namespace {

constexpr int kLanes = 4, kRegisters = 32;
constexpr int kMR = 4, kNRVectors = 4;
#ifdef __ARM_FEATURE_MATMUL_INT8
constexpr int kActivationOffset = 0;
#else
constexpr int kActivationOffset = 128;  // sdot and smull take two signed operands
#endif

using Floats = float32x4_t;
using Ints = int32x4_t;

inline Ints widen(const uint8_t* from) {
  uint32_t word;
  __builtin_memcpy(&word, from, sizeof(word));
  return vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(word)))));
}

inline void narrow(uint8_t* to, Ints values) {
  const int16x4_t halves = vmovn_s32(values);
  const uint32_t word = vget_lane_u32(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(halves, halves))), 0);
  __builtin_memcpy(to, &word, sizeof(word));
}

template <int Count>
inline Ints toBytes(const Floats (&x)[Count]) {
  const auto halves = [&](int first) {
    return vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(x[first])),
                           vcvtnq_s32_f32(x[first + (first + 1 < Count)]));
  };
  return vreinterpretq_s32_u8(vqmovun_high_s16(vqmovun_s16(halves(0)), halves(Count > 2 ? 2 : 0)));
}

inline Floats sqrt(Floats x) {
  return vsqrtq_f32(x);
}
inline Floats max(Floats a, Floats b) {
  return a > b ? a : b;
}
inline Floats min(Floats a, Floats b) {
  return a < b ? a : b;
}
inline Ints nearest(Floats x) {
  return vcvtnq_s32_f32(x);
}
inline Floats floor(Floats x) {
  return vrndmq_f32(x);
}
inline Floats fma(Floats a, Floats b, Floats c) {
  return vfmaq_f32(c, a, b);
}
inline Floats zipLow(Floats a, Floats b) {
  return vzip1q_f32(a, b);
}
inline Floats zipHigh(Floats a, Floats b) {
  return vzip2q_f32(a, b);
}

#ifdef __ARM_FEATURE_DOTPROD
#define JITQUANT_HAS_DOT4
constexpr bool kHasDot4 = true;

inline Ints dot(Ints accumulators, Ints values, Ints weights) {
#ifdef __ARM_FEATURE_MATMUL_INT8
  return vusdotq_s32(accumulators, vreinterpretq_u8_s32(values), vreinterpretq_s8_s32(weights));
#else
  return vdotq_s32(accumulators, vreinterpretq_s8_s32(values), vreinterpretq_s8_s32(weights));
#endif
}

template <int Lines>
inline void interleave(const uint8_t* const (&lines)[4], int64_t offset, Ints (&words)[2]) {
  const auto line = [&](int i) { return vcombine_u8(vld1_u8(lines[i] + offset), uint8x8_t{}); };
  const uint16x8_t upper = vreinterpretq_u16_u8(vzip1q_u8(line(0), line(1))),
                   lower = vreinterpretq_u16_u8(vzip1q_u8(line(2), line(Lines - 1)));
  words[0] = vreinterpretq_s32_u16(vzip1q_u16(upper, lower)),
  words[1] = vreinterpretq_s32_u16(vzip2q_u16(upper, lower));
}
#else
constexpr bool kHasDot4 = false;

inline Ints dot(Ints accumulators, Ints values0, Ints weights0, Ints values1, Ints weights1) {
  const int8x16_t a = vreinterpretq_s8_s32(values0), b = vreinterpretq_s8_s32(weights0),
                  c = vreinterpretq_s8_s32(values1), d = vreinterpretq_s8_s32(weights1);
  const int16x8_t low = vmlal_s8(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vget_low_s8(c), vget_low_s8(d)),
                  high = vmlal_high_s8(vmull_high_s8(a, b), c, d);
  return vpadalq_s16(accumulators, vpaddq_s16(low, high));
}
#endif

}  // namespace
}  // namespace jitquant::runtime

#include "runtime/vec/plain.h"
