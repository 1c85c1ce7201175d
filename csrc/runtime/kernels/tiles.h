// The inner loops of a product: some rows of levels with some vectors of packed weights, all in registers.
#pragma once

#include "runtime/kernels/epilogue.h"

namespace jitquant::runtime {
namespace {

constexpr int kNibbleTileRows = kRegisters / 4 / kTileVectors;
constexpr int64_t kWordRowBytes = 4 * kPanel;

// Weights that a later tile will read: each step of a loop fetches some lines of them.
struct Lookahead {
  const uint8_t* next = nullptr;
  int64_t lines = 0;

  void step() {
    for (int64_t line = 0; line < lines; ++line, next += kCacheLine) __builtin_prefetch(next, 0, 2);
  }
};

struct Tile {
  const uint8_t* levels;
  int64_t stride;
  const uint8_t* weights[kTileVectors];
  int64_t steps;
  const float* groupSums;  // 4 bits: [row][step]
  Floats* sums;            // [vector][kColumnRows]; with 8 bits, these are ints
};

template <int Rows, int Vectors>
[[gnu::noinline]] void multiplyBytes(const Tile& tile, Lookahead& lookahead) {
  Ints sums[Rows][Vectors] = {};
  Lookahead ahead = lookahead;
  const uint8_t* levels = tile.levels;
  const int64_t stride = tile.stride;
  for (int64_t offset = 0, end = tile.steps * 2 * kWordRowBytes; offset != end;
       offset += 2 * kWordRowBytes, levels += kDepthStep) {
    ahead.step();
    Ints first[Vectors], second[Vectors];
    JITQUANT_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      first[v] = loadInts(tile.weights[v] + offset);
      second[v] = loadInts(tile.weights[v] + offset + kWordRowBytes);
    }
    JITQUANT_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Ints a = forDot(splatWord(levels + r * stride)), b = forDot(splatWord(levels + r * stride + 4));
      JITQUANT_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] = dot(sums[r][v], a, first[v], b, second[v]);
    }
  }
  lookahead = ahead;
  Floats* results = tile.sums;
  JITQUANT_UNROLL
  for (int r = 0; r < Rows; ++r) {
    JITQUANT_UNROLL
    for (int v = 0; v < Vectors; ++v) storeInts(results + v * kColumnRows + r, sums[r][v]);
  }
}

// A weight is `step * nibble + lowest`, with both as bfloat16 in its group's header word.
template <int Rows, int Vectors>
[[gnu::noinline]] void multiplyNibbles(const Tile& tile, Lookahead& lookahead) {
  Floats totals[Rows][Vectors] = {};
  Lookahead ahead = lookahead;
  const int64_t stride = tile.stride, groups = tile.steps;
  for (int64_t group = 0; group < groups; ++group) {
    ahead.step();
    Ints sums[Rows][Vectors] = {};
    JITQUANT_UNROLL
    for (int part = 0; part < kGroup / kDepthStep; ++part) {
      const uint8_t* levels = tile.levels + group * kGroup + part * kDepthStep;
      JITQUANT_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const Ints both = loadInts(tile.weights[v] + group * kGroupBytes + (part + 1) * kWordRowBytes);
        const Ints first = both & 0x0f0f0f0f, second = (both >> 4) & 0x0f0f0f0f;
        JITQUANT_UNROLL
        for (int r = 0; r < Rows; ++r)
          sums[r][v] = dot(sums[r][v], forDot(splatWord(levels + r * stride)), first,
                           forDot(splatWord(levels + r * stride + 4)), second);
      }
    }
    JITQUANT_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Words header = Words(loadInts(tile.weights[v] + group * kGroupBytes));
      const Floats step = Floats(header & 0xffff0000U), lowest = Floats(header << 16);
      JITQUANT_UNROLL
      for (int r = 0; r < Rows; ++r)
        totals[r][v] += fma(toFloats(sums[r][v]), step, lowest * tile.groupSums[r * groups + group]);
    }
  }
  lookahead = ahead;
  JITQUANT_UNROLL
  for (int r = 0; r < Rows; ++r) {
    JITQUANT_UNROLL
    for (int v = 0; v < Vectors; ++v) tile.sums[v * kColumnRows + r] = totals[r][v];
  }
}

inline void multiplyTile(const Tile& tile, bool hasNibbles, int64_t rows, int64_t vectors,
                         Lookahead& lookahead) {
  withConstant<kTileVectors>(vectors, [&](auto v) {
    if (hasNibbles)
      return withConstant<kNibbleTileRows>(
          rows, [&](auto r) { multiplyNibbles<r.value, v.value>(tile, lookahead); });
    withConstant<kTileRows>(rows, [&](auto r) { multiplyBytes<r.value, v.value>(tile, lookahead); });
  });
}

}  // namespace
}  // namespace jitquant::runtime
