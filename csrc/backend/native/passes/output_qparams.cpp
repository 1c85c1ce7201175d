#include "backend/native/passes/output_qparams.h"

namespace jitquant::native {
namespace {

// The range that an activation leaves of `range`, which holds zero. The numbers are each function's minimum.
at::Tensor rangeAfter(const Activation& activation, const at::Tensor& range) {
  using enum runtime::Activation;
  switch (activation.kind) {
    case None:
      return range;
    case Clamp:
      return range.clamp(activation.alpha, activation.beta);
    case Silu:
      return range.clamp_min(-0.279);
    case Gelu:
    case GeluTanh:
      return range.clamp_min(-0.171);
    case Hardswish:
      return range.clamp_min(-0.375);
    case Tanh:
      return range.tanh();
    default:
      return {};
  }
}

}  // namespace

at::Tensor calibratedOutputQParams(const GemmOp& op) {
  if (!op.outputRange.defined() || op.other || !op.program.empty()) return {};
  const at::Tensor range = rangeAfter(op.activation, op.outputRange);
  if (!range.defined()) return {};
  const at::Tensor low = range[0].clamp_max(0),
                   scales = ((range[1].clamp_min(0) - low) / UInt8QParams::kQMax).clamp_min(1e-12);
  return at::stack({scales, (-low / scales).round()});
}

}  // namespace jitquant::native
