#include "backend/native/passes/output_qparams.h"

#include "backend/native/graph/channel_views.h"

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
    case LeakyRelu:
      return activation.alpha >= 0 ? at::leaky_relu(range, activation.alpha) : at::Tensor();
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

// A mean of many values fills too little of their range, and a cubic filter leaves it.
bool keepsRange(const ResamplingOp& op) {
  constexpr int64_t kMaxAveraged = 9;
  const auto* pool = dynamic_cast<const PoolOp*>(&op);
  int64_t taps = 1;
  for (const runtime::Window& window : pool ? pool->windows : std::vector<runtime::Window>())
    taps *= window.size;
  return op.onlySelects() || (pool && taps <= kMaxAveraged) || op.mode == runtime::Resampling::Linear ||
         op.mode == runtime::Resampling::LinearAligned;
}

// [2, channels]: the lowest and highest values. A pool, a resizing or a cat stays within those of its
// inputs.
at::Tensor calibratedRangeOf(const EpilogueOp& op, NativeGraph& graph) {
  if (op.calibratedRange) return *op.calibratedRange;
  const auto rangeOf = [&](Value* input) {
    const auto view = channelViewOf(input, graph);
    const at::Tensor whole =
        view && view->dimsAfter == op.spatialDims ? calibratedRangeOf(*view->producer, graph) : at::Tensor();
    return whole.defined() && view->count > 0 ? whole.narrow(1, view->first, view->count) : whole;
  };
  const auto* resampling = dynamic_cast<const ResamplingOp*>(&op);
  at::Tensor range;
  if (const auto* gemm = dynamic_cast<const GemmOp*>(&op)) {
    range = gemm->outputRange;
  } else if (resampling && keepsRange(*resampling)) {
    range = rangeOf(op.input);
  } else if (const auto* cat = dynamic_cast<const CatOp*>(&op); cat && cat->joinsChannels) {
    std::vector<at::Tensor> parts;
    for (const Port& part : cat->parts) parts.push_back(rangeOf(part));
    if (std::ranges::all_of(parts, &at::Tensor::defined)) range = at::cat(parts, 1);
  }
  const bool isKnown = range.defined() && !op.other && op.program.empty();
  return op.calibratedRange.emplace(isKnown ? rangeAfter(op.activation, range) : at::Tensor());
}

}  // namespace

at::Tensor calibratedOutputQParams(const EpilogueOp& op, NativeGraph& graph) {
  const at::Tensor range = calibratedRangeOf(op, graph);
  if (!range.defined()) return {};
  const at::Tensor low = range[0].clamp_max(0),
                   scales = ((range[1].clamp_min(0) - low) / UInt8QParams::kQMax).clamp_min(1e-12);
  return at::stack({scales, (-low / scales).round()});
}

}  // namespace jitquant::native
