// Carries quantization through ops that need no range of their own.
//
//   exact:    f(dequantize(q))      becomes      dequantize(f(q))
//   others:   f(dequantize(q))      becomes      dequantize(quantize(f(dequantize(q)), q's or fixed qparams))
#pragma once

#include "backend/torch/torch_backend.h"
#include "quant/int8_paths.h"

namespace jitquant {

class Propagator {
 public:
  Propagator(const TorchBackend& backend, StaticValues& statics, const Aliasing& aliasing)
      : backend_(backend), statics_(statics), aliasing_(aliasing) {}

  // Empty if the op stays in float. Else it may have been replaced by its functional twin.
  std::optional<PlacedOp> throughOp(Node* node);
  void throughBranch(Node* branch);

 private:
  std::optional<PlacedOp> throughExact(Node* node);
  std::optional<PlacedOp> throughFloat(Node* node);

  const TorchBackend& backend_;
  StaticValues& statics_;
  const Aliasing& aliasing_;
};

//   size(dequantize(q))      becomes      size(q)
void dropNeedlessDequantize(Graph& graph, const Aliasing& aliasing);

// Ends a placement. Dead code goes, with the records of what it held. A ReLU that alone reads the result of
// a scalar layer becomes part of that layer.
void settlePlacement(Graph& graph, std::vector<PlacedOp>& placed);

}  // namespace jitquant
