// uint8 activations times int8 weights on AMX. The stored panels are B tiles as they lie: 1,024 bytes hold 64
// inputs of 16 outputs. The accumulators are exact, and so equal those of the VNNI microkernel.
//
//                 B: tmm6  tmm7
//     A: tmm4        tmm0  tmm1
//        tmm5        tmm2  tmm3
#pragma once

#include "runtime/microkernels/microkernel.h"
#include "runtime/vec/amx.h"

namespace jitquant::runtime {
namespace {

class AmxMicrokernel {
 public:
  static constexpr WeightType kWeightType = WeightType::Int8;
  static constexpr bool kAccumulatesInts = true;
  static constexpr RowAccess kRowAccess = RowAccess::ByStride;
  static constexpr int64_t kMR = kTileRows, kKR = kTileRowBytes;
  using Scope = TileScope;

  // With several segments, the length of each must be a multiple of 4.
  AmxMicrokernel(const GemmShape& shape, Workspace& workspace)
      : segments_(shape.segments),
        segmentBytes_(roundUp(shape.weights.k, 4) / segments_),
        wholeSteps_(segmentBytes_ / kKR),
        tailBytes_(segmentBytes_ % kKR * kPanelWidth),
        panelBytes_(panelBytes(shape.weights.k, kWeightType)),
        // After some 700 idle cycles, the unit takes 280 ns to wake. A short epilogue over 32 rows stays
        // below that, and a longer one pays it once for 96.
        chunkRows_(shape.onlyRequantizes ? 2 * kMR : 6 * kMR),
        tails_(workspace.take<uint8_t>(tailBytes_ ? kNRVectors * segments_ * kTileBytes : 0)) {}

  int64_t chunkRows(int64_t remaining) const {
    return remaining <= chunkRows_ + kMR ? remaining : chunkRows_;
  }

  // Spreads the prefetches of the next N block evenly over this one's steps. Its four panels are read side
  // by side, since the memory serves several streams 5 to 10% faster than one.
  void startBlock(const RowBlock& block) {
    block_ = &block;
    const int64_t steps =
        ceilDiv(block.count, 2 * kMR) * kNRVectors / 2 * segments_ * ceilDiv(segmentBytes_, kKR);
    linesPerStep_ = ceilDiv(panelBytes_ / kCacheLine, steps);
  }

  // A segment's last, partial step gets a B tile that ends in zeros. The A tile may then hold anything there.
  void startWeights(const WeightBlock& weights) {
    weights_ = weights;
    prefetched_ = weights.next, prefetchEnd_ = weights.next ? weights.next + panelBytes_ : nullptr;
    for (int64_t v = 0; tailBytes_ && v < weights.count; ++v) {
      for (int64_t segment = 0; segment < segments_; ++segment) {
        const uint8_t* from = weights.vectors[v] + (segment + 1) * segmentBytes_ * kPanelWidth - tailBytes_;
        uint8_t* to = tailOf(v, segment);
        for (int64_t i = 0; i < kTileBytes; i += kTileRowBytes)
          storeInts(to + i, i < tailBytes_ ? loadInts(from + i) : Ints{});
      }
    }
  }

  void run(int64_t row, int64_t rows, Floats* accumulators) {
    // An N block that cannot stay in L1 would only displace the rows. Streaming it is about 8% faster.
    const bool streams = weights_.count * panelBytes_ > l1Bytes_ * 7 / 8;
    for (const int64_t end = row + rows; row < end; row += 2 * kMR, accumulators += 2 * kMR * kNRVectors) {
      const uint8_t* const* starts = block_->starts + row / kMR * segments_;
      for (int64_t v = 0; v < weights_.count; v += 2) {
        withConstant<2>(ceilDiv(end - row, kMR), [&](auto down) {
          withConstant<2>(weights_.count - v, [&](auto across) {
            streams ? multiply<down.value == 2, across.value == 2, true>(starts, v, accumulators + v)
                    : multiply<down.value == 2, across.value == 2, false>(starts, v, accumulators + v);
          });
        });
      }
    }
  }

 private:
  uint8_t* tailOf(int64_t v, int64_t segment) const {
    return tails_ + (v * segments_ + segment) * kTileBytes;
  }

  template <int Tile, bool Streams>
  static void loadWeights(const uint8_t* from) {
    Streams ? streamTile<Tile>(from, kTileRowBytes) : loadTile<Tile>(from, kTileRowBytes);
  }

  template <bool TwoDown, bool TwoAcross, bool Streams>
  [[gnu::flatten]] void multiply(const uint8_t* const* starts, int64_t v, Floats* accumulators) {
    // Copies, since each tile instruction could change any member as far as the compiler knows.
    const int64_t stride = block_->stride, segments = segments_, wholeBytes = wholeSteps_ * kKR,
                  tailBytes = tailBytes_, lines = linesPerStep_, panel = panelBytes_;
    const uint8_t *prefetched = prefetched_, *prefetchEnd = prefetchEnd_;
    const auto step = [&](const uint8_t* upper, const uint8_t* lower, const uint8_t* left,
                          const uint8_t* right) {
      loadTile<4>(upper, stride);
      loadWeights<6, Streams>(left);
      multiplyTiles<0, 4, 6>();
      if (TwoAcross) loadWeights<7, Streams>(right), multiplyTiles<1, 4, 7>();
      if (TwoDown) loadTile<5>(lower, stride), multiplyTiles<2, 5, 6>();
      if (TwoDown && TwoAcross) multiplyTiles<3, 5, 7>();
      for (int64_t i = prefetched < prefetchEnd ? lines : 0; i > 0; --i, prefetched += kCacheLine) {
        JITQUANT_UNROLL
        for (int own = 0; own < kNRVectors; ++own) __builtin_prefetch(prefetched + own * panel, 0, 2);
      }
    };
    zeroTile<0>();
    if (TwoAcross) zeroTile<1>();
    if (TwoDown) zeroTile<2>();
    if (TwoDown && TwoAcross) zeroTile<3>();
    const uint8_t *left = weights_.vectors[v], *right = weights_.vectors[v + TwoAcross];
    for (int64_t segment = 0; segment < segments; ++segment, left += tailBytes, right += tailBytes) {
      const uint8_t *upper = starts[segment], *lower = starts[TwoDown * segments + segment];
      for (int64_t k = 0; k < wholeBytes; k += kKR, left += kTileBytes, right += kTileBytes)
        step(upper + k, lower + k, left, right);
      if (tailBytes)
        step(upper + wholeBytes, lower + wholeBytes, tailOf(v, segment), tailOf(v + TwoAcross, segment));
    }
    constexpr int64_t kRowBytes = kNRVectors * kVectorBytes;
    storeTile<0>(accumulators, kRowBytes);
    if (TwoAcross) storeTile<1>(accumulators + 1, kRowBytes);
    if (TwoDown) storeTile<2>(accumulators + kMR * kNRVectors, kRowBytes);
    if (TwoDown && TwoAcross) storeTile<3>(accumulators + kMR * kNRVectors + 1, kRowBytes);
    prefetched_ = prefetched;
  }

  const int64_t segments_, segmentBytes_, wholeSteps_, tailBytes_, panelBytes_, chunkRows_;
  const int64_t l1Bytes_ = cacheSizes().l1;
  uint8_t* tails_;
  const RowBlock* block_ = nullptr;
  WeightBlock weights_{};
  int64_t linesPerStep_ = 0;
  const uint8_t *prefetched_ = nullptr, *prefetchEnd_ = nullptr;
};

}  // namespace
}  // namespace jitquant::runtime
