// A microkernel multiplies some rows of activations with one N block of packed weights, over all of K. The
// driver in kernels/gemm.h does the rest. A microkernel is a class with these members:
//
//   kWeightType             the packed weights that it reads
//   kAccumulatesInts        whether its accumulators are int32; else they are floats
//   kRowAccess              whether it finds its rows by pointer or by stride
//   kMR, kKR                the rows of its tile, and the inputs of one step along K; NR is kNR for all
//   Microkernel(GemmShape, workspace)
//   Scope                   an object that lives while a thread runs the microkernel
//   chunkRows(remaining)    how many rows the next call of `run` takes; at most kMaxChunkRows
//   startBlock(rows)        before the N blocks that meet these rows
//   startWeights(weights)   before the chunks that meet this N block
//   run(row, count, accumulators)    fills accumulators[count][kNRVectors]
//   runAndRequantize(to)    optional: the whole block, straight from the registers to the output
#pragma once

#include "runtime/kernels/common/requantize.h"

namespace jitquant::runtime {
namespace {

constexpr int64_t kNR = kNRVectors * kLanes;
constexpr int64_t kMaxChunkRows = 112;

// A panel has four bytes for each of its outputs in a row: one float, or four int8 weights.
constexpr int64_t kPanelRowBytes = 4 * kPanelWidth;

enum class RowAccess {
  ByPointer,  // an indirection buffer, with an address for each row
  ByStride,   // an address for each kMR rows. It reads whole tiles, so up to kMR - 1 rows and kKR - 1 bytes
              // too far.
};

struct GemmShape {
  const Weights& weights;
  int64_t blockRows, segments;  // see RowBlock
  bool storesFloats;            // in rows
  bool onlyRequantizes;         // the epilogue has at most a clamp besides
};

// Rows of a block that go to evenly spaced rows of the output. Rows in no run are computed and dropped.
struct RowRun {
  int64_t first, count, outputRow;
};

// An M block of activations. Each row lies in segments of equal length, such as the lines of a window.
struct RowBlock {
  int64_t count = 0;
  const uint8_t* const* starts = nullptr;  // [row, or tile of rows][segment]
  int64_t stride = 0;                      // between the rows of a tile, for RowAccess::ByStride
  const RowRun* runs = nullptr;
  int64_t runCount = 0;
  const RowQParams* qparams = nullptr;  // if each row has its own
  const float* groupSums = nullptr;     // for Int4: [row][group], the sum of the row's values
  const uint8_t* zeros = nullptr;       // a segment that starts here adds nothing to the accumulators
  const int64_t* moves =
      nullptr;  // for int8 vector microkernels: the results of row i go to row i + moves[i]
};

struct FloatRows {
  const float* first = nullptr;
  int64_t stride = 0;
};

// An N block: up to kNR outputs.
struct WeightBlock {
  const uint8_t* vectors[kNRVectors];  // where the weights of each vector of outputs start in their panel
  int64_t count;
  const uint8_t* next;  // the N block to prefetch, if any
  // What the epilogue will write and read, if that is floats. The CPU does not foresee accesses that lie a
  // whole row apart, so a microkernel may prefetch them.
  FloatRows floatRows[2] = {};
};

}  // namespace
}  // namespace jitquant::runtime
