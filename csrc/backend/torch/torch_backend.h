// The `quantized::` kernels of stock libtorch. Its files need nothing of ours.
#pragma once

#include "backend/backend.h"
#include "ops/table.h"

namespace jitquant {

class TorchBackend final : public Backend {
 public:
  // The engine whose limits apply. Weights are packed again when a file is loaded, for the one then in force.
  explicit TorchBackend(at::QEngine engine) : engine_(engine) {}

  // For the engine in libtorch's global context, which is what the public API promises.
  static TorchBackend current() { return TorchBackend(at::globalContext().qEngine()); }

  at::QEngine engine() const { return engine_; }

  Reason lacksKernel(Node* layer, const Format& format) const override;
  Reason exceedsLimits(Node* op, const Format& format, StaticValues& statics) const override;
  Choice fastest(const Layer& layer, StaticValues& statics) const override;
  double cost(const Workload& work, const Format& format) const override;
  WeightLimits weightLimits(Node* layer, StaticValues& statics) const override;
  bool fullRangeSaturates() const override { return engine_ != at::QEngine::QNNPACK; }
  void adaptShapes(Graph& graph, StaticValues& statics) const override;
  Value* inSafeLayout(Node* op, Value* quantized) const override;
  void protectLayout(Graph& graph) const override;
  void lower(Program& program, const Placement& placement, Lowering lowering,
             StaticValues& statics) const override;

 private:
  at::QEngine engine_;
};

// The stem of the name of a layer's kernel; empty if the op is no layer.
std::string_view kernelNameOf(const Op& op);

// Whether the node is one of torch's quantized kernels, or packs a weight for one.
bool isTorchKernel(const Node* node);

}  // namespace jitquant
