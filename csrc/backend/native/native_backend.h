// Our own kernels: `jitquant::` ops on plain tensors, from the library in runtime/.
// compile.h has the steps from a plan to their calls.
#pragma once

#include "backend/backend.h"

namespace jitquant {

class NativeBackend final : public Backend {
 public:
  // The runtime must be loaded, as its ops arrange the weights.
  explicit NativeBackend(int64_t linearBits, bool cacheInPlace = false);

  Capabilities capabilities() const override;
  Reason lacksKernel(Node* layer, const Format& format) const override;
  Reason exceedsLimits(Node* op, const Format& format, StaticValues& statics) const override;
  Choice fastest(const Layer& layer, StaticValues& statics) const override;
  double cost(const Workload& work, const Format& format) const override;
  double cost(const Handover& handover) const override;
  void lower(const LoweringJob& job) const override;
  std::optional<Method> requirement(const Program& program) const override;

 private:
  int64_t linearBits_;
  bool cacheInPlace_;
};

bool isNativeCall(const Node* node);

}  // namespace jitquant
