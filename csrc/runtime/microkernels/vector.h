// The microkernels that keep their tile in vector registers. `Loops` supplies the inner loop:
//
//   kWeightType, kAccumulatesInts, kMR, kKR     as for a microkernel
//   kStepBytes                                  what one step along K reads of a panel
//   multiply<Rows, Vectors>(RegisterTile&)      for each size up to kMR x kNRVectors
#pragma once

#include "runtime/microkernels/microkernel.h"

namespace jitquant::runtime {
namespace {

// Weights that a later tile will read. Each step of a loop prefetches `Lines` addresses, `pace` bytes apart.
struct Prefetcher {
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

// A tile of few rows may be the only one of its block, so it must prefetch as much as it reads.
template <typename Loops>
constexpr int prefetchesPerStep(int64_t rows) {
  const int64_t lines = Loops::kStepBytes * ceilDiv(kNR, kPanelWidth) / kCacheLine;
  return static_cast<int>(rows < Loops::kMR - 1 ? lines : ceilDiv(lines, 2));
}

struct RegisterTile {
  const uint8_t* const* starts;  // [row][segment]
  int64_t segments, steps;       // of each segment
  const uint8_t* weights[kNRVectors];
  const float* groupSums;  // Int4: [row][step]
  Floats* accumulators;    // [row][kNRVectors]; they may hold ints
  Prefetcher prefetcher;
  const uint8_t* zeros;                // see RowBlock
  const RequantizedRows* requantized;  // if it is set, the tile goes to `output`, and not to `accumulators`
  uint8_t* output;
  const int64_t* moves;  // see RowBlock
  FloatRows floatRows[2];
};

template <int Rows, int Vectors, typename Accumulator>
inline void storeAccumulators(const Accumulator (&accumulators)[Rows][Vectors], Floats* to) {
  JITQUANT_UNROLL
  for (int r = 0; r < Rows; ++r) {
    JITQUANT_UNROLL
    for (int v = 0; v < Vectors; ++v) storeInts(to + r * kNRVectors + v, Ints(accumulators[r][v]));
  }
}

template <int Rows, int Vectors>
inline void finishTile(const Ints (&accumulators)[Rows][Vectors], RegisterTile& tile) {
  const auto rowOf = [moves = tile.moves](int r) { return moves ? r + moves[r] : r; };
  if (tile.requantized) {
    requantizeTile(accumulators, *tile.requantized, tile.output, Rows, rowOf);
    tile.output += Rows * tile.requantized->stride;
    return;
  }
  JITQUANT_UNROLL
  for (int r = 0; r < Rows; ++r) {
    JITQUANT_UNROLL
    for (int v = 0; v < Vectors; ++v)
      storeInts(tile.accumulators + rowOf(r) * kNRVectors + v, accumulators[r][v]);
  }
}

template <int Rows>
inline bool areAll(const uint8_t* const* starts, int64_t step, const uint8_t* address) {
  for (int r = 0; r < Rows; ++r) {
    if (starts[r * step] != address) return false;
  }
  return true;
}

// The loop over K. It calls `step(rows, offset, weights)`, and then advances both by these many bytes.
template <int Rows, int Vectors, int Prefetches, int64_t RowStep, int64_t WeightStep, typename Step>
inline void forKSteps(RegisterTile& tile, int64_t steps, Step step) {
  Prefetcher prefetcher = tile.prefetcher;
  const uint8_t *weights[Vectors], *rows[Rows];
  JITQUANT_UNROLL
  for (int v = 0; v < Vectors; ++v) weights[v] = tile.weights[v];
  for (int64_t segment = 0; segment < tile.segments; ++segment) {
    const int64_t length = steps * RowStep;
    const uint8_t* const* starts = tile.starts + segment;
    if (starts[0] == tile.zeros && areAll<Rows>(starts, tile.segments, tile.zeros)) {
      JITQUANT_UNROLL
      for (int v = 0; v < Vectors; ++v) weights[v] += steps * WeightStep;
      continue;
    }
    JITQUANT_UNROLL
    for (int r = 0; r < Rows; ++r) rows[r] = starts[r * tile.segments] + length;
    // Counting up to zero saves a register.
    for (int64_t offset = -length; offset != 0; offset += RowStep) {
      prefetcher.step<Prefetches>();
      step(rows, offset, weights);
      JITQUANT_UNROLL
      for (int v = 0; v < Vectors; ++v) weights[v] += WeightStep;
    }
  }
  tile.prefetcher.next = prefetcher.next;
}

template <typename Loops>
class VectorMicrokernel {
 public:
  static constexpr WeightType kWeightType = Loops::kWeightType;
  static constexpr bool kAccumulatesInts = Loops::kAccumulatesInts;
  static constexpr RowAccess kRowAccess = RowAccess::ByPointer;
  static constexpr int64_t kMR = Loops::kMR, kKR = Loops::kKR;
  struct Scope {};

  VectorMicrokernel(const GemmShape& shape, Workspace&)
      : steps_(ceilDiv(shape.weights.k, kKR)),
        staysInL1_(packedBytes(shape.weights.n, shape.weights.k, kWeightType) <= cacheSizes().l1),
        // Stores of floats miss the cache, at a high cost if a row has few lines. If they are few at a time,
        // they drain while the next tile is computed.
        chunkRows_(shape.storesFloats && kNR * 4 <= 2 * kCacheLine && shape.weights.k >= 256
                       ? 2 * kMR
                       : 48 / kMR * kMR) {
    tile_.segments = shape.segments, tile_.steps = steps_ / shape.segments;
  }

  int64_t chunkRows(int64_t remaining) const { return remaining < chunkRows_ + kMR ? remaining : chunkRows_; }

  // Spreads the prefetches of the next N block evenly over this one's steps.
  void startBlock(const RowBlock& block) {
    block_ = &block, tile_.zeros = block.zeros;
    if (staysInL1_) return;
    int64_t prefetches = 0;
    for (int64_t row = 0, rows; row < block.count; row += rows) {
      forTiles(rows = chunkRows(block.count - row), [&](int64_t, int64_t height, int64_t count) {
        prefetches += prefetchesPerStep<Loops>(height) * steps_ * count;
      });
    }
    if (block.moves) prefetches -= prefetches / 5;  // those of skipped segments
    pace_ = min(kCacheLine, ceilDiv(ceilDiv(kNR, kPanelWidth) * steps_ * Loops::kStepBytes, prefetches));
  }

  void startWeights(const WeightBlock& weights) {
    vectors_ = weights.count;
    for (int i = 0; i < 2; ++i) tile_.floatRows[i] = weights.floatRows[i];
    for (int64_t v = 0; v < vectors_; ++v) tile_.weights[v] = weights.vectors[v];
    tile_.prefetcher =
        weights.next && pace_ ? Prefetcher{weights.next, pace_} : Prefetcher{weights.vectors[0], 0};
  }

  void run(int64_t row, int64_t rows, Floats* accumulators) {
    tile_.requantized = nullptr;
    runTiles(row, rows, accumulators);
  }

  void runAndRequantize(const RequantizedRows& to)
    requires(kAccumulatesInts)
  {
    tile_.requantized = &to, tile_.output = to.output;
    runTiles(0, block_->count, nullptr);
  }

 private:
  void runTiles(int64_t row, int64_t rows, Floats* accumulators) {
    forTiles(rows, [&](int64_t done, int64_t height, int64_t count) {
      tile_.starts = block_->starts + (row + done) * tile_.segments;
      if (kWeightType == WeightType::Int4) tile_.groupSums = block_->groupSums + (row + done) * steps_;
      tile_.moves = block_->moves ? block_->moves + row + done : nullptr;
      if (accumulators) tile_.accumulators = accumulators + done * kNRVectors;
      withConstant<kNRVectors>(vectors_, [&](auto v) {
        withConstant<kMR>(height, [&](auto r) { multiplyTiles<r.value, v.value>(tile_, count); });
      });
    });
  }

  // Calls `body(first row, height, count)`, for the fewest tiles of nearly equal height.
  template <typename Body>
  static void forTiles(int64_t rows, Body body) {
    const int64_t tiles = ceilDiv(rows, kMR);
    if (tiles * kMR == rows) return body(0, kMR, tiles);
    // A division of 64 bits takes as long as a tile with a small K.
    const int64_t height = static_cast<int32_t>(rows) / static_cast<int32_t>(tiles),
                  higher = rows - height * tiles;
    if (higher > 0) body(0, height + 1, higher);
    body(higher * (height + 1), height, tiles - higher);
  }

  // A tile's worth at a time arrives while it is computed; a whole chunk's would stall.
  template <int Rows, int Vectors>
  static void prefetchTile(FloatRows& rows) {
    if (!rows.first) return;
    const float* row = rows.first;
    JITQUANT_UNROLL
    for (int r = 0; r < Rows; ++r, row += rows.stride) {
      JITQUANT_UNROLL
      for (int i = 0; i < Vectors * kLanes; i += kCacheLine / sizeof(float)) prefetchToL2(row + i);
    }
    rows.first = row;
  }

  // Runs `count` tiles in one call, since for small K the call costs as much as the tile.
  template <int Rows, int Vectors>
  [[gnu::noinline, gnu::flatten]] static void multiplyTiles(RegisterTile& given, int64_t count) {
    RegisterTile tile = given;
    for (; count > 0; --count) {
      for (FloatRows& rows : given.floatRows) prefetchTile<Rows, Vectors>(rows);
      Loops::template multiply<Rows, Vectors>(tile);
      tile.starts += Rows * tile.segments;
      if (tile.moves) tile.moves += Rows;
      if (!tile.requantized) tile.accumulators += Rows * kNRVectors;
      if (kWeightType == WeightType::Int4) tile.groupSums += Rows * tile.steps;
    }
    given.prefetcher.next = tile.prefetcher.next, given.output = tile.output;
  }

  const int64_t steps_;
  const bool staysInL1_;
  const int64_t chunkRows_;
  const RowBlock* block_ = nullptr;
  int64_t vectors_ = 0, pace_ = 0;
  RegisterTile tile_{};
};

}  // namespace
}  // namespace jitquant::runtime
