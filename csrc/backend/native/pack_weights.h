// Gives each op with a weight its packed form. It runs after the passes, which may still change weights.
#pragma once

#include <list>

#include "backend/native/graph/graph.h"
#include "quant/weight_rounding.h"

namespace jitquant::native {

class WeightPacker {
 public:
  // On a device, the runtime's ops round the weights to nearest. Elsewhere the quantizer rounds them now.
  WeightPacker(StaticValues& statics, bool isOnDevice) : statics_(statics), isOnDevice_(isOnDevice) {}

  // One packer serves all methods, so that a weight that they share is packed and stored once.
  void pack(NativeGraph& graph);

 private:
  struct Packed {
    Value *bytes, *scalesAndSums;
  };

  void packLayer(Weights& weights, const runtime::Geometry& geometry, WeightType type, const GemmOp* gemm,
                 Builder builder);
  Packed packMatrices(Value* matrices, const runtime::Geometry& geometry, WeightType type, const GemmOp* gemm,
                      Builder& builder);

  std::optional<ErrorFeedback> feedbackFor(const GemmOp* gemm) const;

  StaticValues& statics_;
  bool isOnDevice_;
  // By the identity of the matrices, the weight type, the number of taps, and whether they are depthwise and
  // weight_only.
  std::map<std::tuple<size_t, WeightType, int64_t, bool, bool>, std::pair<at::Tensor, at::Tensor>> rounded_;
};

// A table that equals the weight of an int8 linear layer, in any method, reads that layer's packed weight.
// The layers must be packed.
void tieEmbeddings(std::list<NativeGraph>& graphs, StaticValues& statics);

}  // namespace jitquant::native
