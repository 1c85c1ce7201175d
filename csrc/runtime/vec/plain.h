// What AVX-512 has instructions for, spelled out for the other instruction sets.
#pragma once

namespace jitquant::runtime {
namespace {

inline Ints loadBytes(const void* from, int64_t count) {
  Ints bytes{};
  __builtin_memcpy(&bytes, from, count);
  return bytes;
}

// A call of memcpy would make the caller save its vector registers.
inline void storeBytes(void* to, Ints bytes, int64_t count) {
#pragma GCC unroll 8
  for (int64_t part = sizeof(Ints) / 2; part > 0; part /= 2) {
    const int64_t done = count & (sizeof(Ints) - 2 * part);
    if (count & part)
      __builtin_memcpy(static_cast<uint8_t*>(to) + done, reinterpret_cast<uint8_t*>(&bytes) + done, part);
  }
}

inline Ints widen(const uint8_t* from, int64_t count) {
  uint8_t bytes[kLanes] = {};
  for (int64_t lane = 0; lane < count; ++lane) bytes[lane] = from[lane];
  return widen(bytes);
}

inline void narrow(uint8_t* to, Ints values, int64_t count) {
  for (int64_t lane = 0; lane < count; ++lane) to[lane] = static_cast<uint8_t>(values[lane]);
}

inline Ints toWords(const Ints (&values)[4]) {
  using Words = uint32_t __attribute__((vector_size(sizeof(Floats))));
  return Ints(Words(values[0]) | Words(values[1]) << 8 | Words(values[2]) << 16 | Words(values[3]) << 24);
}

inline Floats roughQuotient(Floats a, Floats b) {
  return a / b;
}

template <typename Curve>
inline Floats powerOfTwo(Floats x, Curve ofFraction) {
  using Words = uint32_t __attribute__((vector_size(sizeof(Floats))));
  // At these ends the exponent field spells zero and infinity.
  x = min(Floats{} + 128, max(Floats{} - 127, x));
  const Floats whole = floor(x);
  return ofFraction(x - whole) * Floats((Words(nearest(whole)) + 127) << 23);
}

}  // namespace
}  // namespace jitquant::runtime
