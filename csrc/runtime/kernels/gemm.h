// The GEMM driver: activations [M][K] times packed weights [N][K], for any microkernel. docs/kernels.md shows
// its loop nest. A linear layer and a convolution differ only in `Rows`, which makes the M blocks:
//
//   Params
//   rowsOf(params), matricesOf(params)                  M, and the number of weight matrices
//   Rows(params, rows of a block, tileRows, workspace)  `tileRows` is kMR for RowAccess::ByStride, else 0
//   cachedRowBytesOf(params)                            optional: what a row adds to a block in L2, if not K
//   layout()                                            a RowLayout
//   pack(matrix, block)                                 a RowBlock, which is valid until the next call
#pragma once

#include "runtime/kernels/common/epilogue.h"
#include "runtime/microkernels/microkernel.h"

namespace jitquant::runtime {
namespace {

static_assert(kNR <= kEpilogueWidth);

struct RowLayout {
  int64_t blocks;
  int64_t segments = 1;
  bool hasRowQParams = false;
  int64_t matrixChannels = 0;  // between the output channels of one matrix and those of the next
  bool isScattered = false;    // see EpilogueKernel
  int64_t outputStep = 1;
  bool reordersRows = false;  // see RowBlock::moves; a block is then one chunk
};

inline int64_t rowBytesOf(const Weights& weights) {
  return weights.k * (weights.takesFloats ? 4 : 1);
}

// The stride of copied rows: an odd number of cache lines, so that the rows of a tile do not compete for one
// set of the cache. It leaves room for writing whole vectors.
inline int64_t rowStrideOf(const Weights& weights) {
  const int64_t bytes = rowBytesOf(weights);
  return bytes < kCacheLine ? roundUp(bytes, kInt4GroupSize) + kInt4GroupSize
                            : (ceilDiv(bytes + kSlackBytes, kCacheLine) | 1) * kCacheLine;
}

// The size of a buffer of such rows, of which the microkernel may read whole tiles.
inline int64_t rowBufferBytes(int64_t rows, int64_t stride, int64_t tileRows) {
  return roundUp(rows, max(1, tileRows)) * stride + kSlackBytes;
}

// Whether whole tiles of these rows can be read where they lie, without passing `end`.
inline bool tilesFit(const uint8_t* first, int64_t rows, int64_t stride, int64_t tileRows, int64_t k,
                     const uint8_t* end) {
  return (roundUp(rows, tileRows) - 1) * stride + roundUp(k, kCacheLine) <= end - first;
}

// Fills the addresses of rows that are one stride apart.
inline void pointAtRows(const uint8_t* first, int64_t rows, int64_t stride, int64_t tileRows,
                        const uint8_t** starts) {
  for (int64_t row = 0; row < rows; row += max(1, tileRows)) *starts++ = first + row * stride;
}

template <typename Rows, typename Microkernel>
class GemmKernel {
 public:
  using Params = typename Rows::Params;

  GemmKernel(const Params& params, int64_t maxThreads, Workspace& workspace)
      : params_(params),
        weights_(params.weights),
        matrices_(Rows::matricesOf(params)),
        weightBlocks_(ceilDiv(weights_.n, kNR)),
        panelBytes_(panelBytes(weights_.k, Microkernel::kWeightType)),
        matrixBytes_(ceilDiv(weights_.n, kPanelWidth) * panelBytes_),
        blockRows_(blockRowsFor(maxThreads)),
        rows_(params, blockRows_, kReadsByStride ? Microkernel::kMR : 0, workspace),
        layout_(rows_.layout()),
        microkernel_(
            {weights_, blockRows_, layout_.segments, storesFloatRows(), onlyRequantizes(params.epilogue)},
            workspace),
        epilogue_(params.epilogue,
                  !Microkernel::kAccumulatesInts ? TileType::Float
                  : layout_.hasRowQParams        ? TileType::Int32PerRow
                                                 : TileType::Int32,
                  workspace, layout_.isScattered, layout_.outputStep),
        accumulators_(
            workspace.take<Floats>((layout_.reordersRows ? blockRows_ : kMaxChunkRows) * kNRVectors)),
        scalings_(workspace.take<Scaling>(kIsInt4 ? kNRVectors : 0)) {}

  int64_t tasks() const { return layout_.blocks * matrices_ * weightBlocks_; }

  // Reading a weight from memory takes as long as three rows do. AMX does about 16 rows in the time of 4.
  int64_t work() const {
    return (Rows::rowsOf(params_) / (kReadsByStride ? 4 : 1) + 3) * matrices_ * matrixBytes_ / kVectorBytes *
           2;
  }

  void run(Range tasks) {
    [[maybe_unused]] const typename Microkernel::Scope scope;
    for (int64_t task = tasks.begin; task < tasks.end;) {
      const int64_t matrix = task / weightBlocks_ % matrices_, first = task % weightBlocks_,
                    count = min(tasks.end - task, weightBlocks_ - first);
      const RowBlock block = rows_.pack(matrix, task / weightBlocks_ / matrices_);
      microkernel_.startBlock(block);
      const int64_t step = isBackwards() ? -1 : 1;
      for (int64_t i = 0, n = step < 0 ? first + count - 1 : first; i < count; ++i, n += step)
        multiply(block, matrix, n * kNR, (n + step) * kNR);
      task += count;
    }
  }

 private:
  static constexpr bool kReadsByStride = Microkernel::kRowAccess == RowAccess::ByStride,
                        kIsInt4 = Microkernel::kWeightType == WeightType::Int4;

  bool isBackwards() const {
    if constexpr (requires { params_.backwards; }) return params_.backwards;
    return false;
  }

  bool storesFloatRows() const {
    return !params_.epilogue.output.qparams.scales && params_.epilogue.output.plane <= 1;
  }

  // Weights that stay in L2 meet blocks that stay in L1. Larger ones are read from memory once for each
  // block, so the blocks are as large as L2 allows.
  int64_t blockRowsFor(int64_t maxThreads) const {
    constexpr int64_t kUnit = kReadsByStride ? 2 * Microkernel::kMR : Microkernel::kMR,
                      kChunk = kReadsByStride ? 64 : 48 / kUnit * kUnit, kMaxChunks = 8;
    const int64_t rows = Rows::rowsOf(params_);
    if (rows <= kUnit) return max(1, rows);
    const CacheSizes& cache = cacheSizes();
    const int64_t bytes = matrixBytes_ <= cache.l2 / 4 && !kReadsByStride ? cache.l1 / 2 : cache.l2 * 5 / 16;
    int64_t chunks = bytes / (rowBytesOf(weights_) * kChunk);
    if constexpr (requires { Rows::cachedRowBytesOf(params_); })
      chunks = cache.l2 / 4 / (Rows::cachedRowBytesOf(params_) * kChunk);
    const int64_t target = max(1, min(kMaxChunks, chunks)) * kChunk;
    int64_t blocks = ceilDiv(rows, target + kChunk / 3);
    // Threads that share a block each make it, so that pays only if the rows are few.
    const int64_t threads = threadsFor(work(), maxThreads);
    if (matrices_ == 1 && rows >= threads * (weightBlocks_ < 4 * threads ? kUnit : kChunk))
      blocks = roundUp(blocks, threads);
    return min(rows, roundUp(ceilDiv(rows, blocks), kUnit));
  }

  const uint8_t* weightsAt(int64_t matrix, int64_t output) const {
    return weights_.packed + matrix * matrixBytes_ + output / kPanelWidth * panelBytes_ +
           output % kPanelWidth * 4;
  }

  // One M block with the N block that starts at output `first`. The one at `next` follows.
  void multiply(const RowBlock& block, int64_t matrix, int64_t first, int64_t next) {
    const int64_t width = min(kNR, weights_.n - first), channel = matrix * layout_.matrixChannels + first;
    WeightBlock weights{
        {}, ceilDiv(width, kLanes), next >= 0 && next < weights_.n ? weightsAt(matrix, next) : nullptr};
    for (int64_t v = 0; v < weights.count; ++v) weights.vectors[v] = weightsAt(matrix, first + v * kLanes);
    findFloatRows(block, channel, weights);
    microkernel_.startWeights(weights);
    if (block.count == 1 && epilogue_.takesSingleRows()) {
      microkernel_.run(0, 1, accumulators_);
      return epilogue_.runSingleRow(
          accumulators_, *block.qparams, block.runs->outputRow, channel, width,
          [&](int64_t own, int64_t lanes) { return perRowScaling(weights_, own, lanes); });
    }
    selectChannels(channel, width);
    if constexpr (requires(RequantizedRows to) { microkernel_.runAndRequantize(to); }) {
      const RequantizedRows to = epilogue_.requantizedRows(block.runs->outputRow);
      if (to.output && block.runCount == 1) return microkernel_.runAndRequantize(to);
    }

    const RowRun *run = block.runs, *end = run + block.runCount;
    for (int64_t row = 0, rows; row < block.count; row += rows) {
      rows = layout_.reordersRows ? block.count : microkernel_.chunkRows(block.count - row);
      microkernel_.run(row, rows, accumulators_);
      if (kIsInt4) dequantizeInt4(block.qparams + row, rows, weights.count);
      run = forParts(run, end, row, rows, [&](const RowRun& part) {
        epilogue_.run({accumulators_ + (part.first - row) * kNRVectors, kNRVectors * kVectorBytes, part.count,
                       part.outputRow, block.qparams ? block.qparams + part.first : nullptr});
      });
    }
  }

  // Calls `body` on the parts of the runs that lie in these rows. Returns the first run that reaches past
  // them.
  template <typename Body>
  const RowRun* forParts(const RowRun* run, const RowRun* end, int64_t row, int64_t rows, Body body) const {
    for (; run != end && run->first < row + rows; ++run) {
      const int64_t first = max(row, run->first), last = min(row + rows, run->first + run->count);
      body(RowRun{first, last - first, run->outputRow + (first - run->first) * layout_.outputStep});
      if (last < run->first + run->count) break;
    }
    return run;
  }

  void selectChannels(int64_t first, int64_t width) {
    epilogue_.select(first, width, [&](int64_t channel, int64_t lanes) {
      if (!layout_.hasRowQParams)
        return staticScaling(weights_, channel, lanes, Microkernel::kAccumulatesInts ? kActivationOffset : 0);
      const Scaling scaling = perRowScaling(weights_, channel, lanes);
      if (kIsInt4) scalings_[(channel - first) / kLanes] = scaling;
      return kIsInt4 ? Scaling() : scaling;
    });
  }

  void dequantizeInt4(const RowQParams* qparams, int64_t rows, int64_t vectors) const {
    for (int64_t row = 0; row < rows; ++row) {
      Floats* own = accumulators_ + row * kNRVectors;
      for (int64_t v = 0; v < vectors; ++v)
        own[v] = dequantizeRow(own[v], qparams[row], scalings_[v].weightSums, scalings_[v].affine);
    }
  }

  // The epilogue's float rows for this block, from `channel` on.
  void findFloatRows(const RowBlock& block, int64_t channel, WeightBlock& weights) const {
    if (block.runCount != 1 || layout_.isScattered || block.count <= kMR) return;
    const Epilogue& epilogue = params_.epilogue;
    const auto rowsOf = [&](const void* data, int64_t stride) {
      return FloatRows{
          static_cast<const float*>(data) + (epilogue.firstRow + block.runs->outputRow) * stride + channel,
          stride};
    };
    if (storesFloatRows()) weights.floatRows[0] = rowsOf(epilogue.output.data, epilogue.output.stride);
    if (epilogue.combine != Combine::None && !epilogue.other.qparams.scales && isMatrix(epilogue.other))
      weights.floatRows[1] = rowsOf(epilogue.other.data, epilogue.other.stride);
  }

  const Params& params_;
  const Weights& weights_;
  const int64_t matrices_, weightBlocks_, panelBytes_, matrixBytes_, blockRows_;
  Rows rows_;
  const RowLayout layout_;
  Microkernel microkernel_;
  EpilogueKernel epilogue_;
  Floats* accumulators_;
  Scaling* scalings_;
};

}  // namespace
}  // namespace jitquant::runtime
