#include "backend/xnnpack/xnnpack_backend.h"

#include "ops/conv.h"

namespace jitquant {
namespace {

constexpr const char* kNoWeightOnly = "XNNPACK has no kernel for float activations with rounded weights";

bool hasStaticKernel(const Op& op) {
  return op.rule == Rule::Weighted || op.family == Family::Concat || op.schema == "aten::add.Tensor" ||
         op.schema == "aten::mul.Tensor";
}

}  // namespace

Reason XnnpackBackend::lacksKernel(Node* layer, const Format& format) const {
  if (format.weights == WeightFormat::Float16 || format == formatOf(Precision::WeightOnly))
    return kNoWeightOnly;
  if (format.activations == ActivationMode::Static && !hasStaticKernel(*opOf(layer)))
    return "XNNPACK has only a float kernel for it, or none";
  return TorchBackend::lacksKernel(layer, format);
}

Reason XnnpackBackend::exceedsLimits(Node* op, const Format& format, StaticValues& statics) const {
  if (const auto conv = convOf(op, statics)) {
    if (conv->dims == 3) return "XNNPACK has no 3-D convolution";
    if (format.activations != ActivationMode::Static) return "XNNPACK's convolutions need calibration";
  }
  return TorchBackend::exceedsLimits(op, format, statics);
}

Choice XnnpackBackend::fastest(const Layer& layer, StaticValues& statics) const {
  if (hasFamily(layer.node, Family::Conv)) return {Precision::Static};
  const Choice choice = TorchBackend::fastest(layer, statics);
  // XNNPACK's dynamic kernel always has a range for each row.
  const bool isDynamicLinear =
      choice.precision == Precision::Dynamic && hasFamily(layer.node, Family::Linear);
  return isDynamicLinear ? Choice{Precision::PerRow} : choice;
}

void XnnpackBackend::lower(const LoweringJob& job) const {
  for (Layer& layer : job.layers) {
    // The planner falls back on this precision where 8-bit activations would be too coarse.
    if (layer.has(Precision::WeightOnly)) layer.decline(kNoWeightOnly);
    // The delegate takes the plain dynamic pattern, and does by itself what torch's kernel needs float ops
    // for.
    if (job.lowering == Lowering::Debug && layer.has(Precision::PerRow))
      layer.report.precision = Precision::Dynamic;
  }
  TorchBackend::lower(job);
}

}  // namespace jitquant
