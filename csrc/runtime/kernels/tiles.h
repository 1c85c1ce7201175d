// The inner loops of a product: some rows of the input with some vectors of packed weights, all in registers.
#pragma once

#include "runtime/kernels/epilogue.h"

namespace jitquant::runtime {
namespace {

constexpr int kNibbleTileRows = most(2, kTileRows / 2);  // each row has the sums of its group too
constexpr int64_t kWordRowBytes = 4 * kPanelWidth;

// Weights that a later tile will read. Each step of a loop fetches `Lines` places, `pace` bytes apart.
struct Lookahead {
  const uint8_t* next = nullptr;
  int64_t pace = 0;

  template <int Lines>
  void step() {
    JITQUANT_UNROLL
    for (int line = 0; line < Lines; ++line) {
      __builtin_prefetch(next, 0, 2);
      next += pace;
      asm("" : "+r"(next));  // else the compiler spends a register on each multiple of the pace
    }
  }
};

// A tile of few rows is soon done, and may be the only one, so it must fetch as much as it reads.
constexpr int linesAhead(int64_t bits, int64_t rows) {
  const int64_t whole = (bits == 4   ? kInt4GroupBytes
                         : bits == 8 ? 2 * kWordRowBytes
                                     : kWordRowBytes) *
                        ((kTileVectors * kLanes + kPanelWidth - 1) / kPanelWidth) / kCacheLine;
  return static_cast<int>(rows < (bits == 4 ? kNibbleTileRows : kTileRows) - 1 ? whole : ceilDiv(whole, 2));
}

// A row of the input lies in segments of equal length, such as the lines of a window.
struct Tile {
  const uint8_t* const* starts;  // [row][segment]
  int64_t segments, steps;       // of each segment
  const uint8_t* weights[kTileVectors];
  const float* groupSums;  // 4 bits: [row][step]
  Floats* sums;            // [vector][kColumnRows]; with 8 bits, these are ints
  Lookahead ahead;
};

template <int Rows, int Vectors, typename Sum>
inline void storeSums(const Sum (&sums)[Rows][Vectors], Floats* results) {
  JITQUANT_UNROLL
  for (int r = 0; r < Rows; ++r) {
    JITQUANT_UNROLL
    for (int v = 0; v < Vectors; ++v) storeInts(results + v * kColumnRows + r, Ints(sums[r][v]));
  }
}

// Calls `step(rows, offset, weights)` along each segment, whose rows and weights advance by these many bytes.
template <int Rows, int Vectors, int Lines, int64_t RowStep, int64_t WeightStep, typename Step>
inline void walkTile(Tile& tile, int64_t steps, Step step) {
  Lookahead ahead = tile.ahead;
  const uint8_t *weights[Vectors], *rows[Rows];
  JITQUANT_UNROLL
  for (int v = 0; v < Vectors; ++v) weights[v] = tile.weights[v];
  for (int64_t segment = 0; segment < tile.segments; ++segment) {
    const int64_t length = steps * RowStep;
    JITQUANT_UNROLL
    for (int r = 0; r < Rows; ++r) rows[r] = tile.starts[r * tile.segments + segment] + length;
    // Counting up to zero saves a register.
    for (int64_t offset = -length; offset != 0; offset += RowStep) {
      ahead.step<Lines>();
      step(rows, offset, weights);
      JITQUANT_UNROLL
      for (int v = 0; v < Vectors; ++v) weights[v] += WeightStep;
    }
  }
  tile.ahead.next = ahead.next;
}

template <int Rows, int Vectors>
void multiplyBytes(Tile& tile) {
  // With few sums, each would wait for its own last product.
  constexpr bool kHasTwoChains = kDotsOnce && Rows * Vectors <= 4;
  Ints sums[Rows][Vectors] = {}, others[Rows][Vectors] = {};
  walkTile<Rows, Vectors, linesAhead(8, Rows), kKAlignment, 2 * kWordRowBytes>(
      tile, tile.steps, [&](const auto& rows, int64_t offset, const auto& weights) {
        Ints first[Vectors], second[Vectors];
        JITQUANT_UNROLL
        for (int v = 0; v < Vectors; ++v)
          first[v] = loadInts(weights[v]), second[v] = loadInts(weights[v] + kWordRowBytes);
        JITQUANT_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const Ints a = forDot(splatWord(rows[r] + offset)), b = forDot(splatWord(rows[r] + offset + 4));
          JITQUANT_UNROLL
          for (int v = 0; v < Vectors; ++v) {
            if constexpr (kHasTwoChains) {
              sums[r][v] = dot(sums[r][v], a, first[v]), others[r][v] = dot(others[r][v], b, second[v]);
            } else {
              sums[r][v] = dot(sums[r][v], a, first[v], b, second[v]);
            }
          }
        }
      });
  JITQUANT_UNROLL
  for (int i = 0; i < (kHasTwoChains ? Rows * Vectors : 0); ++i)
    sums[i / Vectors][i % Vectors] += others[i / Vectors][i % Vectors];
  storeSums(sums, tile.sums);
}

// The same one word at a time, for a tile that leaves no registers for the weights of two.
template <int Rows, int Vectors>
void multiplyBytesByWords(Tile& tile) {
  Ints sums[Rows][Vectors] = {};
  walkTile<Rows, Vectors, linesAhead(8, Rows) / 2, kKAlignment / 2, kWordRowBytes>(
      tile, 2 * tile.steps, [&](const auto& rows, int64_t offset, const auto& weights) {
        Ints words[Vectors];
        JITQUANT_UNROLL
        for (int v = 0; v < Vectors; ++v) words[v] = loadInts(weights[v]);
        JITQUANT_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const Ints levels = forDot(splatWord(rows[r] + offset));
          JITQUANT_UNROLL
          for (int v = 0; v < Vectors; ++v) sums[r][v] = dot(sums[r][v], levels, words[v]);
        }
      });
  storeSums(sums, tile.sums);
}

// A weight is `step * nibble + lowest`, with both as bfloat16 in its group's header word.
template <int Rows, int Vectors>
void multiplyNibbles(Tile& tile) {
  Floats totals[Rows][Vectors] = {};
  const int64_t groups = tile.steps;
  const float* groupSums = tile.groupSums;
  walkTile<Rows, Vectors, linesAhead(4, Rows), kInt4GroupSize, kInt4GroupBytes>(
      tile, tile.steps, [&](const auto& rows, int64_t offset, const auto& weights) {
        Ints sums[Rows][Vectors] = {};
        JITQUANT_UNROLL
        for (int part = 0; part < kInt4GroupSize / kKAlignment; ++part) {
          JITQUANT_UNROLL
          for (int v = 0; v < Vectors; ++v) {
            const Ints both = loadInts(weights[v] + (part + 1) * kWordRowBytes);
            const Ints first = both & 0x0f0f0f0f, second = (both >> 4) & 0x0f0f0f0f;
            JITQUANT_UNROLL
            for (int r = 0; r < Rows; ++r) {
              const uint8_t* levels = rows[r] + offset + part * kKAlignment;
              sums[r][v] =
                  dot(sums[r][v], forDot(splatWord(levels)), first, forDot(splatWord(levels + 4)), second);
            }
          }
        }
        JITQUANT_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const Words header = Words(loadInts(weights[v]));
          const Floats step = Floats(header & 0xffff0000U), lowest = Floats(header << 16);
          JITQUANT_UNROLL
          for (int r = 0; r < Rows; ++r)
            totals[r][v] += fma(toFloats(sums[r][v]), step, lowest * groupSums[r * groups]);
        }
        ++groupSums;
      });
  storeSums(totals, tile.sums);
}

template <int Rows, int Vectors>
void multiplyFloats(Tile& tile) {
  Floats sums[Rows][Vectors] = {};
  walkTile<Rows, Vectors, linesAhead(32, Rows), sizeof(float), kWordRowBytes>(
      tile, tile.steps, [&](const auto& rows, int64_t offset, const auto& weights) {
        JITQUANT_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const Floats x = Floats(splatWord(rows[r] + offset));
          JITQUANT_UNROLL
          for (int v = 0; v < Vectors; ++v) sums[r][v] = fma(x, Floats(loadInts(weights[v])), sums[r][v]);
        }
      });
  storeSums(sums, tile.sums);
}

// One tile after another down the rows. A shallow one takes hardly longer than a call.
template <int Rows, void (*Multiply)(Tile&)>
[[gnu::noinline, gnu::flatten]] void multiplyTiles(Tile& given, int64_t count) {
  Tile tile = given;
  for (; count > 0; --count) {
    Multiply(tile);
    tile.starts += Rows * tile.segments, tile.sums += Rows;
    if (tile.groupSums) tile.groupSums += Rows * tile.steps;
  }
  given.ahead.next = tile.ahead.next;
}

using TileLoop = void (*)(Tile&, int64_t count);

inline TileLoop tileLoopFor(int64_t bits, int64_t rows, int64_t vectors) {
  TileLoop loop = nullptr;
  withConstant<kTileVectors>(vectors, [&](auto v) {
    if (bits == 4)
      return withConstant<kNibbleTileRows>(
          rows, [&](auto r) { loop = multiplyTiles<r.value, multiplyNibbles<r.value, v.value>>; });
    withConstant<kTileRows>(rows, [&](auto r) {
      if constexpr (kDotsOnce && (r.value + 2) * v.value + 2 > kRegisters) {
        loop = multiplyTiles<r.value, multiplyBytesByWords<r.value, v.value>>;
      } else {
        loop = multiplyTiles<r.value, multiplyBytes<r.value, v.value>>;
      }
      if (bits == 32) loop = multiplyTiles<r.value, multiplyFloats<r.value, v.value>>;
    });
  });
  return loop;
}

}  // namespace
}  // namespace jitquant::runtime
