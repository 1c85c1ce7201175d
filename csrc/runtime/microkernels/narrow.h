// uint8 activations times int8 weights, for at most four outputs, as of a last layer that makes a picture or
// a sound. They would leave most lanes idle, so K lies across the lanes, and those are added up at the end.
#pragma once

#include "runtime/microkernels/microkernel.h"

namespace jitquant::runtime {
namespace {

class NarrowMicrokernel {
 public:
  static constexpr WeightType kWeightType = WeightType::Int8;
  static constexpr bool kAccumulatesInts = true;
  static constexpr RowAccess kRowAccess = RowAccess::ByPointer;
  static constexpr int64_t kMR = kRegisters / 8, kKR = kVectorBytes, kMaxOutputs = 4;
  struct Scope {};

  // A segment has at least kKR bytes.
  NarrowMicrokernel(const GemmShape& shape, Workspace& workspace)
      : outputs_(shape.weights.n),
        segments_(shape.segments),
        segmentBytes_(roundUp(shape.weights.k, kKAlignment) / segments_),
        steps_(ceilDiv(segmentBytes_, kKR)),
        weights_(workspace.take<Ints>(segments_ * steps_ * outputs_)) {}

  static int64_t chunkRows(int64_t remaining) { return min(remaining, 64); }

  void startBlock(const RowBlock& block) { block_ = &block; }

  // A segment's last step ends where the segment does. It has zeros for what the step before has read.
  void startWeights(const WeightBlock& weights) {
    if (weights.vectors[0] == panel_) return;
    panel_ = weights.vectors[0];
    Ints* to = weights_;
    for (int64_t segment = 0; segment < segments_; ++segment) {
      for (int64_t step = 0; step < steps_; ++step) {
        for (int64_t n = 0; n < outputs_; ++n, ++to) {
          for (int64_t lane = 0, k = offsetOf(step); lane < kLanes; ++lane, k += 4)
            (*to)[lane] = k < step * kKR
                              ? 0
                              : splatWord(panel_ + (segment * segmentBytes_ + k) * kPanelWidth + 4 * n)[0];
        }
      }
    }
  }

  void run(int64_t row, int64_t rows, Floats* accumulators) const {
    withConstant<kMaxOutputs>(outputs_, [&](auto n) {
      for (int64_t done = 0; done < rows; done += kMR)
        multiply<n.value>(row + done, accumulators + done * kNRVectors);
    });
  }

 private:
  int64_t offsetOf(int64_t step) const { return min(step * kKR, segmentBytes_ - kKR); }

  template <int Outputs>
  void multiply(int64_t row, Floats* accumulators) const {
    Ints sums[kMR * kMaxOutputs] = {};
    const Ints* weights = weights_;
    for (int64_t segment = 0; segment < segments_; ++segment) {
      const uint8_t* rows[kMR];
      JITQUANT_UNROLL
      for (int r = 0; r < kMR; ++r)
        rows[r] = block_->starts[min(row + r, block_->count - 1) * segments_ + segment];
      for (int64_t step = 0; step < steps_; ++step, weights += Outputs) {
        JITQUANT_UNROLL
        for (int r = 0; r < kMR; ++r) {
          const Ints values = forDot(loadInts(rows[r] + offsetOf(step)));
          JITQUANT_UNROLL
          for (int n = 0; n < Outputs; ++n)
            sums[r * kMaxOutputs + n] = dot(sums[r * kMaxOutputs + n], values, weights[n]);
        }
      }
    }
    JITQUANT_UNROLL
    for (int first = 0; first < kMR * kMaxOutputs; first += kLanes) {
      Floats square[kLanes];
      JITQUANT_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = Floats(sums[first + i]);
      const auto totals =
          Ints(reduceEach(square, [](Floats a, Floats b) { return Floats(Ints(a) + Ints(b)); }));
      JITQUANT_UNROLL
      for (int i = 0; i < kLanes; i += kMaxOutputs) {
        Ints own{};
        __builtin_memcpy(&own, reinterpret_cast<const int32_t*>(&totals) + i, kMaxOutputs * sizeof(int32_t));
        accumulators[(first + i) / kMaxOutputs * kNRVectors] = Floats(own);
      }
    }
  }

  const int64_t outputs_, segments_, segmentBytes_, steps_;
  Ints* weights_;  // [segment][step][output]
  const RowBlock* block_ = nullptr;
  const uint8_t* panel_ = nullptr;
};

}  // namespace
}  // namespace jitquant::runtime
