// Rows of levels times packed matrices, in blocks that stay in the cache. A linear layer and a convolution
// differ only in how they make a block of rows.
#pragma once

#include "runtime/kernels/rows.h"
#include "runtime/kernels/tiles.h"

namespace jitquant::runtime {
namespace {

constexpr int64_t kStrip = kTileVectors * kLanes;  // the outputs of a tile
constexpr int64_t kChunkRows = 48 / kTileRows * kTileRows;
constexpr int64_t kCachedWeightBytes = 128 << 10;

struct RowBlock {
  const uint8_t* levels = nullptr;
  int64_t stride = 0;
  const RowRange* ranges = nullptr;  // if each row has its own
  const float* groupSums = nullptr;  // for 4-bit weights
  const int64_t* places = nullptr;
  int64_t first = 0, count = 0;
};

inline int64_t stepsOf(const Weights& weights) {
  return partsOf(weights.depth, weights.bits == 4 ? kGroup : kDepthStep);
}

inline int64_t panelBytesOf(const Weights& weights) {
  return stepsOf(weights) * (weights.bits == 4 ? kGroupBytes : kDepthStep * kPanel);
}

inline int64_t matrixBytesOf(const Weights& weights) {
  return partsOf(weights.outputs, kPanel) * panelBytesOf(weights);
}

// An odd number of cache lines, so that the rows of a tile do not compete for one set.
inline int64_t levelStrideOf(const Weights& weights) {
  return weights.depth < kCacheLine ? roundUp(weights.depth, kGroup) + kGroup
                                    : (partsOf(weights.depth + kSlackBytes, kCacheLine) | 1) * kCacheLine;
}

// Without a last part that is much smaller than the others.
inline int64_t nextPart(int64_t left, int64_t largest) {
  return left >= 2 * largest ? largest : left > largest ? (left + 1) / 2 : left;
}

class StripProduct {
 public:
  StripProduct(const Weights& weights, const Epilogue& epilogue)
      : weights_(weights),
        epilogue_(epilogue),
        hasNibbles_(weights.bits == 4),
        tileRows_(hasNibbles_ ? kNibbleTileRows : kTileRows),
        steps_(stepsOf(weights)),
        panelBytes_(panelBytesOf(weights)),
        matrixBytes_(matrixBytesOf(weights)) {}

  // `next` is the strip that comes after this one.
  void run(const RowBlock& block, int64_t matrix, int64_t strip, int64_t next) {
    const int64_t first = strip * kStrip, width = least(kStrip, weights_.outputs - first),
                  vectors = partsOf(width, kLanes);
    const int64_t channel = matrix * weights_.outputs + first;
    Tile tile{nullptr, block.stride, {}, steps_, nullptr, nullptr};
    for (int64_t v = 0; v < vectors; ++v) tile.weights[v] = weightsAt(matrix, first + v * kLanes);

    Lookahead ahead;
    const int64_t stripBytes = partsOf(kStrip, kPanel) * panelBytes_;
    const uint8_t* enough = nullptr;
    if (matrixBytes_ > kCachedWeightBytes && next >= 0 && next * kStrip < weights_.outputs) {
      ahead = {weightsAt(matrix, next * kStrip),
               partsOf(stripBytes, kCacheLine * steps_ * partsOf(block.count, tileRows_))};
      enough = ahead.next + stripBytes;
    }
    for (int64_t row = 0, rows; row < block.count; row += rows) {
      rows = block.count - row <= kColumnRows ? block.count - row : kChunkRows;
      for (int64_t done = 0, count; done < rows; done += count) {
        count = nextPart(rows - done, tileRows_);
        tile.levels = block.levels + (row + done) * block.stride;
        if (hasNibbles_) tile.groupSums = block.groupSums + (row + done) * steps_;
        tile.sums = sums_ + done;
        if (!block.places) fetchFloatRows(block.first + row + done, count, channel);
        if (ahead.next >= enough) ahead.lines = 0;
        multiplyTile(tile, hasNibbles_, count, vectors, ahead);
      }
      for (int64_t v = 0; v < vectors; ++v) {
        finishColumn({sums_ + v * kColumnRows, rows, channel + v * kLanes, least(kLanes, width - v * kLanes),
                      block.first + row, block.places ? block.places + row : nullptr},
                     block.ranges ? block.ranges + row : nullptr);
      }
    }
  }

 private:
  const uint8_t* weightsAt(int64_t matrix, int64_t output) const {
    return weights_.packed + matrix * matrixBytes_ + output / kPanel * panelBytes_ + output % kPanel * 4;
  }

  // The CPU does not foresee accesses that lie a whole row apart.
  void fetchFloatRows(int64_t place, int64_t count, int64_t channel) const {
    const auto fetch = [&](const void* data, int64_t stride) {
      for (int64_t row = place; row < place + count; ++row) {
        for (int64_t c = 0; c < kStrip; c += kCacheLine / 4)
          __builtin_prefetch(static_cast<const float*>(data) + row * stride + channel + c, 0, 2);
      }
    };
    if (!epilogue_.target.grid.scales && !epilogue_.target.plane)
      fetch(epilogue_.target.data, epilogue_.target.stride);
    if (epilogue_.combine != Combine::None && !epilogue_.other.grid.scales)
      fetch(epilogue_.other.data, epilogue_.other.stride);
  }

  void finishColumn(const Column& column, const RowRange* ranges) const {
    const auto row = [&](ChannelRow which) {
      return load(weights_.channels + which * weights_.channelStride + column.channel, column.width);
    };
    const Floats scale = row(kScaleRow), bias = row(kBiasRow), sum = row(kSumRow);
    Floats* values = column.values;
    const auto* ints = reinterpret_cast<const LooseInts*>(values);
    if (!ranges)
      return finishSums(epilogue_, column, ints, row(kShiftRow) - float{kLevelOffset} * sum, scale, bias);
    const auto rescale = [=, rows = column.rows](auto sumsOf) {
      for (int64_t i = 0; i < rows; ++i)
        values[i] = fma(fma(splat(kLevelOffset - ranges[i].zeroPoint), sum, sumsOf(i)) * scale,
                        splat(ranges[i].scale), bias);
    };
    hasNibbles_ ? rescale([=](int64_t i) { return values[i]; })
                : rescale([=](int64_t i) { return toFloats(ints[i]); });
    finish(epilogue_, column);
  }

  const Weights& weights_;
  const Epilogue& epilogue_;
  const bool hasNibbles_;
  const int64_t tileRows_, steps_, panelBytes_, matrixBytes_;
  Floats sums_[kTileVectors * kColumnRows];
};

// Small weights stay in the cache, and meet few rows at a time. Large ones are read once for each block.
inline int64_t blockRowsFor(int64_t rows, const Weights& weights) {
  constexpr int64_t kSmallBlockBytes = 16 << 10, kLargeBlockBytes = 320 << 10, kMostChunks = 8;
  const int64_t bytes =
      matrixBytesOf(weights) <= 2 * kCachedWeightBytes ? kSmallBlockBytes : kLargeBlockBytes;
  return least(rows, most(1, least(kMostChunks, bytes / (weights.depth * kChunkRows))) * kChunkRows);
}

// Each thread makes a `Maker(job, rows of a block)`, whose `make(matrix, first, count)` gives a RowBlock.
template <typename Maker, typename Job>
void multiply(const Job& job, int64_t rows, int64_t matrices, bool backwards, const Threads& threads) {
  if (rows == 0) return;
  const Weights& weights = job.weights;
  const int64_t strips = partsOf(weights.outputs, kStrip);
  // Reading a weight from memory takes as long as a few rows do.
  const int64_t work = (rows + 3) * matrices * matrixBytesOf(weights) / kVectorBytes * 2;
  // Threads that share a block each make it, so that pays only if the rows are few.
  const int64_t sharers = threadsFor(work, threads);
  int64_t blocks = partsOf(rows, blockRowsFor(rows, weights) + kColumnRows - kChunkRows);
  if (matrices == 1 && rows >= sharers * (strips < 4 * sharers ? kTileRows : kChunkRows))
    blocks = roundUp(blocks, sharers);
  const int64_t blockRows = least(rows, roundUp(partsOf(rows, blocks), kTileRows));
  blocks = partsOf(rows, blockRows);

  share(blocks * matrices * strips, work, threads, [&](int64_t begin, int64_t end) {
    Maker maker(job, blockRows);
    StripProduct product(weights, job.epilogue);
    for (int64_t task = begin; task < end;) {
      const int64_t matrix = task / strips % matrices, first = task / strips / matrices * blockRows;
      const RowBlock block = maker.make(matrix, first, least(blockRows, rows - first));
      const int64_t firstStrip = task % strips, count = least(end - task, strips - firstStrip);
      for (int64_t i = 0; i < count; ++i) {
        const int64_t strip = firstStrip + (backwards ? count - 1 - i : i);
        product.run(block, matrix, strip, backwards ? strip - 1 : strip + 1);
      }
      task += count;
    }
  });
}

}  // namespace
}  // namespace jitquant::runtime
