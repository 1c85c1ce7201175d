// The int8 GEMMs of attention: results[row][v] = bytes[row] . words[...][v], where each lane of a vector is a
// query, and a word holds four of its bytes. One operand is unsigned, and the other signed.
#pragma once

#include "runtime/vec/vec.h"

#ifdef __AVX512VNNI__
#include "runtime/vec/amx.h"
#endif

namespace jitquant::runtime {
namespace {

// `bytes` and `results` have room for a multiple of 16 rows, and `bytes` and `words` for one of 64 along K.
// Past `k`, the words are zeros.
template <int BandVectors>
struct BandOperands {
  const uint8_t* bytes;
  int64_t rows, stride, k;
  const Floats (*words)[BandVectors];
  int64_t vectors;
  Floats (*results)[BandVectors];
};

struct VectorBandGemm {
  struct Scope {};

  template <bool BytesAreUnsigned, int BandVectors>
  static void multiply(const BandOperands<BandVectors>& operands) {
    withConstant<BandVectors>(operands.vectors,
                              [&](auto v) { multiplyVectors<BytesAreUnsigned, v.value>(operands); });
  }

  template <bool BytesAreUnsigned, int Vectors, int BandVectors>
  [[gnu::noinline]] static void multiplyVectors(const BandOperands<BandVectors> operands) {
    constexpr int kRows = kRegisters / (kHasDot4 ? 4 : 8);
    for (int64_t first = 0; first < operands.rows; first += kRows) {
      Ints accumulators[kRows][Vectors] = {};
      const uint8_t* bytes = operands.bytes + first * operands.stride;
      for (int64_t word = 0; 4 * word < operands.k; word += kHasDot4 ? 1 : 2) {
        JITQUANT_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const uint8_t* own = bytes + r * operands.stride + 4 * word;
          JITQUANT_UNROLL
          for (int v = 0; v < Vectors; ++v) {
            auto& sum = accumulators[r][v];
            const Ints a = splatWord(own), c = Ints(operands.words[word][v]);
            if constexpr (kHasDot4) {
              sum = BytesAreUnsigned ? dot(sum, forDot(a), c) : dot(sum, c, a);
            } else {
              const Ints b = splatWord(own + 4), d = Ints(operands.words[word + 1][v]);
              sum = BytesAreUnsigned ? dot(sum, forDot(a), c, forDot(b), d) : dot(sum, c, a, d, b);
            }
          }
        }
      }
      JITQUANT_UNROLL
      for (int r = 0; r < kRows; ++r) {
        JITQUANT_UNROLL
        for (int v = 0; v < Vectors; ++v) operands.results[first + r][v] = Floats(accumulators[r][v]);
      }
    }
  }
};

#ifdef __AVX512VNNI__

// tmm0 to tmm2 accumulate, tmm3 to tmm5 hold the words, and tmm6 the bytes.
struct AmxBandGemm {
  using Scope = TileScope;

  template <bool BytesAreUnsigned>
  [[gnu::noinline, gnu::flatten]] static void multiply(const BandOperands<3> operands) {
    constexpr int64_t kStride = sizeof(*operands.words);
    const auto forTiles = [vectors = operands.vectors](auto body) {
      body(Constant<0>());
      if (vectors > 1) body(Constant<1>());
      if (vectors > 2) body(Constant<2>());
    };
    for (int64_t row = 0; row < operands.rows; row += kTileRows) {
      forTiles([](auto v) { zeroTile<v.value>(); });
      for (int64_t k = 0; k < operands.k; k += kTileRowBytes) {
        loadTile<6>(operands.bytes + row * operands.stride + k, operands.stride);
        forTiles([&](auto v) {
          if (row == 0 || operands.k > kTileRowBytes)
            loadTile<3 + v.value>(&operands.words[k / 4][v.value], kStride);
          multiplyTiles<v.value, 6, 3 + v.value, BytesAreUnsigned>();
        });
      }
      forTiles([&](auto v) { storeTile<v.value>(&operands.results[row][v.value], kStride); });
    }
  }
};

#endif

}  // namespace
}  // namespace jitquant::runtime
