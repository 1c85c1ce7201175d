// Requantizes a tile of int32 accumulators while it is still in registers. Most convolutions need no other
// epilogue, and for a small K a round trip through memory would cost more than their products.
#pragma once

#include "runtime/kernels/common/epilogue_loops.h"

namespace jitquant::runtime {
namespace {

// It gives the same bits as an epilogue with Store::Folded.
struct RequantizedRows {
  const ChannelVector* channels = nullptr;
  Ints lowest = {};  // a byte for each channel
  uint8_t* output = nullptr;
  int64_t stride = 0, width = 0;
};

// Of the first `rows` rows, row r goes to row `rowOf(r)` from `output` on.
template <int Rows, int Vectors, typename RowOf>
inline void requantizeTile(const Ints (&accumulators)[Rows][Vectors], const RequantizedRows& to,
                           uint8_t* output, int64_t rows, RowOf rowOf) {
  Floats values[Rows][Vectors];
  JITQUANT_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    const ChannelVector& own = to.channels[v];
    JITQUANT_UNROLL
    for (int r = 0; r < Rows; ++r)
      values[r][v] = min(own.high, fma(toFloats(accumulators[r][v]), own.affine.scale, own.affine.bias));
  }
  const int64_t stride = to.stride, width = to.width;
  const auto lowest = Bytes(to.lowest);
  Ints bytes[Rows];
  JITQUANT_UNROLL
  for (int r = 0; r < Rows; ++r) {
    const auto own = Bytes(toBytes(values[r]));
    bytes[r] = Ints(own > lowest ? own : lowest);
  }
  JITQUANT_UNROLL
  for (int r = 0; r < Rows; ++r) {
    if (r < rows) storeQuantized<Vectors>(output + rowOf(r) * stride, bytes[r], width);
  }
}

}  // namespace
}  // namespace jitquant::runtime
