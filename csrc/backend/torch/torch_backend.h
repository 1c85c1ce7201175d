// The `quantized::` kernels of stock libtorch. Its files need nothing of ours.
#pragma once

#include "backend/backend.h"
#include "layers/placement.h"
#include "ops/table.h"

namespace jitquant {

// What a layer's kernel asks of int8 weights.
struct WeightLimits {
  bool sevenBits = false;  // its accumulators can saturate, and it cannot narrow its activations instead
  bool oneScale = false;   // per tensor, not per output channel
};

class TorchBackend : public Backend {
 public:
  // The engine whose limits apply. Weights are packed again when a file is loaded, for the one then in force.
  explicit TorchBackend(at::QEngine engine) : engine_(engine) {}

  // For the engine in libtorch's global context, which is what the public API promises.
  static TorchBackend current() { return TorchBackend(at::globalContext().qEngine()); }

  at::QEngine engine() const { return engine_; }

  Capabilities capabilities() const override;
  Reason lacksKernel(Node* layer, const Format& format) const override;
  Reason exceedsLimits(Node* op, const Format& format, StaticValues& statics) const override;
  Choice fastest(const Layer& layer, StaticValues& statics) const override;
  double cost(const Workload& work, const Format& format) const override;
  double cost(const Handover& handover) const override;
  bool beatsFloat(const Workload& work, const Format& format) const override;
  void prepare(Graph& graph, StaticValues& statics) const override;
  void lower(const LoweringJob& job) const override;

  // For placing Q/DQ nodes, here and in compat.

  WeightLimits weightLimits(Node* layer, StaticValues& statics) const;
  bool fullRangeSaturates() const { return engine_ != at::QEngine::QNNPACK; }
  // The tensor that `op` is to read in place of `quantized`: itself, or a contiguous copy.
  Value* inSafeLayout(Node* op, Value* quantized) const;
  // After placement: lets float code and callers see memory laid out as the float ops left it.
  void protectLayout(Graph& graph) const;
  // Replaces each placed op by a kernel call, and names the kernel in its layer's report.
  void lowerPlacement(Program& program, const Layers& layers, const Placement& placement, Lowering lowering,
                      StaticValues& statics) const;

 private:
  at::QEngine engine_;
};

// The stem of the name of a layer's kernel; empty if the op is no layer.
std::string_view kernelNameOf(const Op& op);

// Whether the node is one of torch's quantized kernels, or packs a weight for one.
bool isTorchKernel(const Node* node);

}  // namespace jitquant
