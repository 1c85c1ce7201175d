// The AMX instructions. They are written as assembly, since the intrinsics of g++ 12 do not tell the compiler
// what memory they touch. A test can name a software model of them in JITQUANT_AMX_MODEL.
#pragma once

#include "runtime/vec/vec.h"

namespace jitquant::runtime {
namespace {

constexpr int64_t kTileRows = 16, kTileRowBytes = 64, kTileBytes = kTileRows * kTileRowBytes;

struct alignas(64) TileConfig {
  uint8_t palette, startRow, reserved[14];
  uint16_t rowBytes[16];
  uint8_t rows[16];
};

#ifdef JITQUANT_AMX_MODEL
#include JITQUANT_AMX_MODEL
#else

inline void configureTiles(const TileConfig& config) {
  asm volatile("ldtilecfg %0" ::"m"(config) : "memory");
}

inline void releaseTiles() {
  asm volatile("tilerelease" ::: "memory");
}

template <int Tile>
inline void zeroTile() {
  asm volatile("tilezero %%tmm%c0" ::"n"(Tile));
}

template <int Tile>
inline void loadTile(const void* from, int64_t stride) {
  asm volatile("tileloadd (%1,%2,1), %%tmm%c0" ::"n"(Tile), "r"(from), "r"(stride) : "memory");
}

// The same, for data that is read once and is not to displace others from L1.
template <int Tile>
inline void streamTile(const void* from, int64_t stride) {
  asm volatile("tileloaddt1 (%1,%2,1), %%tmm%c0" ::"n"(Tile), "r"(from), "r"(stride) : "memory");
}

template <int Tile>
inline void storeTile(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c0, (%1,%2,1)" ::"n"(Tile), "r"(to), "r"(stride) : "memory");
}

// Accumulators[m][n] += the sum over k and i of Left[m][4 * k + i] * Right[k][4 * n + i]. One operand has
// unsigned bytes, and the other signed ones.
template <int Accumulators, int Left, int Right, bool LeftIsUnsigned = true>
inline void multiplyTiles() {
  if constexpr (LeftIsUnsigned) {
    asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(Accumulators), "n"(Left), "n"(Right));
  } else {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(Accumulators), "n"(Left), "n"(Right));
  }
}

#endif

// Configures eight whole tiles while it lives. Other libraries use the tiles too, so no configuration is kept
// from one call to the next; making one and releasing it takes 90 ns.
struct TileScope {
  TileScope() {
    static constexpr TileConfig kWhole{
        1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    configureTiles(kWhole);
  }
  TileScope(const TileScope&) = delete;
  ~TileScope() { releaseTiles(); }
};

}  // namespace
}  // namespace jitquant::runtime
