// Rows of levels times packed matrices, in blocks that stay in the cache. A linear layer and a convolution
// differ only in how they make a block of rows.
#pragma once

#include "runtime/kernels/rows.h"
#include "runtime/kernels/tiles.h"

namespace jitquant::runtime {
namespace {

constexpr int64_t kStrip = kTileVectors * kLanes;  // the outputs of a tile
constexpr int64_t kChunkRows = 48 / kTileRows * kTileRows;
constexpr int64_t kFirstLevelBytes = 32 << 10, kCachedWeightBytes = 256 << 10;

struct RowBlock {
  const uint8_t* const* starts = nullptr;  // [row][segment]
  int64_t segments = 1;
  const RowRange* ranges = nullptr;  // if each row has its own
  const float* groupSums = nullptr;  // for 4-bit weights
  const int64_t* places = nullptr;
  int64_t first = 0, count = 0;
};

inline int64_t stepsOf(const Weights& weights) {
  return weights.bits == 8   ? ceilDiv(weights.depth, kKAlignment)
         : weights.bits == 4 ? ceilDiv(weights.depth, kInt4GroupSize)
                             : weights.depth;
}

inline int64_t panelBytesOf(const Weights& weights) {
  return stepsOf(weights) * (weights.bits == 8   ? kKAlignment * kPanelWidth
                             : weights.bits == 4 ? kInt4GroupBytes
                                                 : kWordRowBytes);
}

inline int64_t matrixBytesOf(const Weights& weights) {
  return ceilDiv(weights.outputs, kPanelWidth) * panelBytesOf(weights);
}

inline int64_t rowBytesOf(const Weights& weights) {
  return weights.depth * (weights.bits == 32 ? 4 : 1);
}

// An odd number of cache lines, so that the rows of a tile do not compete for one set.
inline int64_t rowStrideOf(const Weights& weights) {
  const int64_t bytes = rowBytesOf(weights);
  return bytes < kCacheLine ? roundUp(bytes, kInt4GroupSize) + kInt4GroupSize
                            : (ceilDiv(bytes + kSlackBytes, kCacheLine) | 1) * kCacheLine;
}

// Multiplies one block of rows, a strip of outputs at a time.
class StripProduct {
 public:
  StripProduct(const Weights& weights, const Epilogue& epilogue, const RowBlock& block, int64_t matrix)
      : weights_(weights),
        epilogue_(epilogue),
        block_(block),
        tileRows_(weights.bits == 4 ? kNibbleTileRows : kTileRows),
        steps_(stepsOf(weights)),
        panelBytes_(panelBytesOf(weights)),
        firstChannel_(matrix * weights.outputs),
        matrix_(weights.packed + matrix * matrixBytesOf(weights)) {
    const Elements elements = weights.bits != 8 ? Elements::Floats
                              : block.ranges    ? Elements::RangedInts
                                                : Elements::Ints;
    finishers_[0] = Finisher(epilogue, elements, block.places);
    for (Finisher& finisher : finishers_) finisher = finishers_[0];
    tile_.segments = block.segments, tile_.steps = steps_ / block.segments;
    // Stores of floats miss the cache, at a high cost if a row has few lines. If they are few at a time, they
    // drain while the next tile is computed.
    const bool storesFloats = !epilogue.target.grid.scales && epilogue.target.plane <= 1;
    const bool isNarrow = kStrip * 4 <= 2 * kCacheLine;
    chunkRows_ = storesFloats && isNarrow && weights.depth >= kLeastDeep ? 2 * kTileRows : kChunkRows;
    if (matrixBytesOf(weights) <= kFirstLevelBytes) return;
    int64_t lines = 0;
    forChunks([&](int64_t, int64_t rows) {
      forTiles(rows, [&](int64_t, int64_t height, int64_t count) {
        lines += linesAhead(weights.bits, height) * steps_ * count;
      });
    });
    pace_ = least(kCacheLine, ceilDiv(ceilDiv(kStrip, kPanelWidth) * panelBytes_, lines));
  }

  // `next` is the strip that comes after this one.
  void run(int64_t strip, int64_t next) {
    const int64_t first = strip * kStrip, width = least(kStrip, weights_.outputs - first),
                  vectors = ceilDiv(width, kLanes), channel = firstChannel_ + first;
    for (int64_t v = 0; v < vectors; ++v) tile_.weights[v] = weightsAt(first + v * kLanes);
    const bool hasNext = pace_ > 0 && next >= 0 && next * kStrip < weights_.outputs;
    tile_.ahead = {weightsAt(hasNext ? next * kStrip : first), hasNext ? pace_ : 0};
    for (int64_t v = 0; v < vectors; ++v) select(v, channel + v * kLanes, least(kLanes, width - v * kLanes));

    forChunks([&](int64_t row, int64_t rows) {
      if (!block_.places && block_.count > kTileRows) fetchFloatRows(block_.first + row, rows, channel);
      forTiles(rows, [&](int64_t done, int64_t height, int64_t count) {
        tile_.starts = block_.starts + (row + done) * block_.segments;
        if (weights_.bits == 4) tile_.groupSums = block_.groupSums + (row + done) * steps_;
        tile_.sums = sums_ + done;
        tileLoopFor(weights_.bits, height, vectors)(tile_, count);
      });
      for (int64_t v = 0; v < vectors; ++v) {
        Floats* sums = sums_ + v * kColumnRows;
        for (int64_t i = 0; weights_.bits == 4 && i < rows; ++i)
          sums[i] = rescaled(sums[i], block_.ranges[row + i], weightSums_[v], affines_[v]);
        finishers_[v].finish({sums, rows, block_.first + row, kVectorBytes,
                              block_.places ? block_.places + row : nullptr,
                              block_.ranges ? block_.ranges + row : nullptr});
      }
    });
  }

 private:
  static constexpr int64_t kLeastDeep = 256;

  template <typename Body>
  void forChunks(Body body) const {
    for (int64_t row = 0, rows; row < block_.count; row += rows) {
      rows = block_.count - row < chunkRows_ + kTileRows ? block_.count - row : chunkRows_;
      body(row, rows);
    }
  }

  // Calls `body(first row, height, count)`, for the fewest tiles of nearly equal height.
  template <typename Body>
  void forTiles(int64_t rows, Body body) const {
    const int64_t tiles = weights_.bits == 4 ? ceilDiv(rows, kNibbleTileRows) : ceilDiv(rows, kTileRows);
    if (tiles * tileRows_ == rows) return body(0, tileRows_, tiles);
    // A division of 64 bits takes as long as a shallow tile.
    const int64_t height = static_cast<int32_t>(rows) / static_cast<int32_t>(tiles),
                  higher = rows - height * tiles;
    if (higher > 0) body(0, height + 1, higher);
    body(higher * (height + 1), height, tiles - higher);
  }

  const uint8_t* weightsAt(int64_t output) const {
    return matrix_ + output / kPanelWidth * panelBytes_ + output % kPanelWidth * 4;
  }

  void select(int64_t v, int64_t channel, int64_t width) {
    if (!block_.ranges)
      return finishers_[v].select(channel, width,
                                  affineOf(weights_, channel, width, weights_.bits == 8 ? kLevelOffset : 0));
    const auto row = [&](ChannelRow which) {
      return load(weights_.channels + which * weights_.channelStride + channel, width);
    };
    affines_[v] = {row(kScaleRow), row(kBiasRow)}, weightSums_[v] = row(kSumRow);
    finishers_[v].select(channel, width, weights_.bits == 4 ? Affine() : affines_[v], weightSums_[v]);
  }

  // The CPU does not foresee accesses that lie a whole row apart.
  void fetchFloatRows(int64_t place, int64_t count, int64_t channel) const {
    const auto fetch = [&](const void* data, int64_t stride) {
      for (int64_t row = place; row < place + count; ++row) {
        for (int64_t c = 0; c < kStrip; c += kCacheLine / 4)
          __builtin_prefetch(static_cast<const float*>(data) + row * stride + channel + c);
      }
    };
    if (!epilogue_.target.grid.scales && !epilogue_.target.plane)
      fetch(epilogue_.target.data, epilogue_.target.stride);
    if (epilogue_.combine != Combine::None && !epilogue_.other.grid.scales)
      fetch(epilogue_.other.data, epilogue_.other.stride);
  }

  const Weights& weights_;
  const Epilogue& epilogue_;
  const RowBlock& block_;
  const int64_t tileRows_, steps_, panelBytes_, firstChannel_;
  const uint8_t* matrix_;
  int64_t chunkRows_, pace_ = 0;
  Tile tile_{};
  Finisher finishers_[kTileVectors];
  Affine affines_[kTileVectors];
  Floats weightSums_[kTileVectors], sums_[kTileVectors * kColumnRows];
};

// Small weights stay in the cache, and meet few rows at a time. Large ones are read once for each block.
inline int64_t blockRowsFor(int64_t rows, const Weights& weights) {
  constexpr int64_t kSmallBlockBytes = 16 << 10, kLargeBlockBytes = 320 << 10, kMostChunks = 8;
  const int64_t bytes = matrixBytesOf(weights) <= kCachedWeightBytes ? kSmallBlockBytes : kLargeBlockBytes;
  return least(rows, most(1, least(kMostChunks, bytes / (rowBytesOf(weights) * kChunkRows))) * kChunkRows);
}

// Each thread makes a `Maker(job, rows of a block)`, whose `make(matrix, first, count)` gives a RowBlock.
template <typename Maker, typename Job>
void multiply(const Job& job, int64_t rows, int64_t matrices, bool backwards, const Threads& threads) {
  if (rows == 0) return;
  const Weights& weights = job.weights;
  const int64_t strips = ceilDiv(weights.outputs, kStrip);
  // Reading a weight from memory takes as long as a few rows do.
  const int64_t work = (rows + 3) * matrices * matrixBytesOf(weights) / kVectorBytes * 2;
  // Threads that share a block each make it, so that pays only if the rows are few.
  const int64_t sharers = threadsFor(work, threads);
  int64_t blocks = ceilDiv(rows, blockRowsFor(rows, weights) + kColumnRows - kChunkRows);
  if (matrices == 1 && rows >= sharers * (strips < 4 * sharers ? kTileRows : kChunkRows))
    blocks = roundUp(blocks, sharers);
  const int64_t blockRows = least(rows, roundUp(ceilDiv(rows, blocks), kTileRows));
  blocks = ceilDiv(rows, blockRows);

  share(blocks * matrices * strips, work, threads, [&](int64_t begin, int64_t end) {
    Maker maker(job, blockRows);
    for (int64_t task = begin; task < end;) {
      const int64_t matrix = task / strips % matrices, first = task / strips / matrices * blockRows;
      const RowBlock block = maker.make(matrix, first, least(blockRows, rows - first));
      StripProduct product(weights, job.epilogue, block, matrix);
      const int64_t firstStrip = task % strips, count = least(end - task, strips - firstStrip);
      for (int64_t i = 0; i < count; ++i) {
        const int64_t strip = firstStrip + (backwards ? count - 1 - i : i);
        product.run(strip, backwards ? strip - 1 : strip + 1);
      }
      task += count;
    }
  });
}

}  // namespace
}  // namespace jitquant::runtime
