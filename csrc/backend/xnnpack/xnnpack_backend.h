// Plans for ExecuTorch's XNNPACK delegate. Its Q/DQ form is what is exported, and torch's kernels stand in
// for XNNPACK's while a plan is judged.
#pragma once

#include "backend/torch/torch_backend.h"

namespace jitquant {

class XnnpackBackend final : public TorchBackend {
 public:
  XnnpackBackend() : TorchBackend(current()) {}

  Reason lacksKernel(Node* layer, const Format& format) const override;
  Reason exceedsLimits(Node* op, const Format& format, StaticValues& statics) const override;
  Choice fastest(const Layer& layer, StaticValues& statics) const override;
  bool beatsFloat(const Workload&, const Format&) const override { return true; }
  // XNNPACK is as fast with any padding, so convolutions keep their spelling.
  void prepare(Graph&, StaticValues&) const override {}
  void lower(const LoweringJob& job) const override;
};

}  // namespace jitquant
