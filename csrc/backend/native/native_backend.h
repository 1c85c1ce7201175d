// Our own kernels: `jitquant::` ops on plain tensors, from the library in runtime/.
//
// Each layer first becomes a call from floats to floats. The ops around it then move into its prologue and
// epilogue, and last, a tensor that only calls read is handed over in int8.
#pragma once

#include "backend/backend.h"

namespace jitquant {

class NativeBackend final : public Backend {
 public:
  // The runtime must be loaded, as its ops pack the weights.
  explicit NativeBackend(int64_t linearBits);

  Abilities abilities() const override {
    return {.roundsForItself = true, .linearBits = linearBits_, .upsamplesLines = true};
  }
  Reason lacksKernel(Node* layer, const Format& format) const override;
  Reason exceedsLimits(Node* op, const Format& format, StaticValues& statics) const override;
  Choice fastest(const Layer& layer, StaticValues& statics) const override;
  double cost(const Workload& work, const Format& format) const override;
  void lower(Program& program, const Placement& placement, Lowering lowering,
             StaticValues& statics) const override;
  std::optional<Method> requirement(const Module& root) const override;

 private:
  int64_t linearBits_;
};

bool isNativeCall(const Node* node);

}  // namespace jitquant
