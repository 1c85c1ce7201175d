#include "backend/torch/lower.h"

#include "backend/torch/fallback.h"
#include "backend/torch/kernel_table.h"
#include "backend/torch/margins.h"
#include "backend/torch/weights.h"
#include "ir/marks.h"

namespace jitquant {
namespace {

// On integers, as qnnpack's clamp scrambles NHWC tensors.
constexpr const char* kClamp = R"(
def f(q: Tensor, low: int, high: int) -> Tensor:
    return torch._make_per_tensor_quantized_tensor(q.int_repr().clamp(low, high), q.q_scale(), q.q_zero_point())
)";

constexpr const char* kLevel = R"(
def f(bound: float, scale: float, zero_point: int) -> int:
    return int(min(max(round(bound / scale) + zero_point, 0.0), 255.0))
)";

// The kernel saturates at the ends of its quantized range, which often lie within the bounds already.
Value* clampIfNeeded(Builder& builder, Value* quantized, const Bounds& bounds, const StaticCall& call,
                     StaticValues& statics) {
  if (std::isinf(bounds.high) && (call.relu || std::isinf(bounds.low))) return quantized;
  const auto level = [&](double bound, int64_t end) {
    return std::isinf(bound) ? builder.constant(end)
                             : builder.script(kLevel, {bound, call.scale, call.zeroPoint});
  };
  Value* low = call.relu ? builder.constant(0) : level(bounds.low, 0);
  Value* high = level(bounds.high, UInt8QParams::kQMax);
  Value* needed = builder.script("def f(low: int, high: int):\n    return high - low < 255", {low, high});
  const auto clamp = [&](Builder& here) { return here.script(kClamp, {quantized, low, high}); };
  if (const auto known = statics.number(needed)) return *known != 0 ? clamp(builder) : quantized;
  return builder.select(needed, clamp, [&](Builder&) { return quantized; });
}

Lowered lowerStatic(Builder& builder, const PlacedOp& op, const LoweringContext& context) {
  const StaticCall call{builder.reuse(op.outputQParams.scale), builder.reuse(op.outputQParams.zeroPoint),
                        op.bounds.low == 0};
  Lowered lowered = op.weights.empty() ? lowerObserved(builder, op, call, context.statics)
                                       : lowerWeighted(builder, op, call, context);
  lowered.outputs[0] = clampIfNeeded(builder, lowered.outputs[0], op.bounds, call, context.statics);
  return lowered;
}

// The kernel derives the qparams that placement gave the output.
Lowered lowerScalar(Builder& builder, const PlacedOp& op, StaticValues& statics) {
  const std::string kernel = c10::str(kernelOf(*opOf(op.node)).name, op.activation ? "_relu" : "");
  return {kernel, {builder.call(kernel, {op.inputs[0], *statics.number(op.node->input(1))})}};
}

// These ops take a quantized tensor under their own names.
Lowered lowerSameOp(Builder& builder, const PlacedOp& op, const LoweringContext& context) {
  const Op& row = *opOf(op.node);
  if (row.family == Family::Pad) return {"", {insertQuantizedPad(builder, op.inputs[0], op.node->input(1))}};
  const auto run = [&](Value* operand) {
    return withFloatFallback(builder, op, {operand}, context.statics, [&](Builder& here) {
      std::vector<Value*> inputs = op.node->inputs().vec();
      inputs[0] = operand;
      return here.repeat(op.node, inputs)->output();
    });
  };
  if (row.family == Family::Pool)
    return {"", {context.checks.around(builder, op.inputs[0], row.spatialDims + 2, run)}};
  return row.rule == Rule::Exact && row.schema != "aten::pixel_unshuffle" ? Lowered()
                                                                          : Lowered{"", {run(op.inputs[0])}};
}

// The float op stays. An executor that optimizes widens each weight once; any other does so at each call.
Lowered lowerWeightOnly(const PlacedOp& op, StaticValues& statics) {
  widenStoredWeights(op, statics);
  return {op.node->kind().toQualString(), {}};
}

Lowered lowerOp(const PlacedOp& op, const LoweringContext& context) {
  Builder builder = Builder::before(op.node);
  if (!op.layer) return lowerSameOp(builder, op, context);
  if (hasRule(op.node, Rule::Scalar)) return lowerScalar(builder, op, context.statics);
  if (op.format == formatOf(Precision::WeightOnly)) return lowerWeightOnly(op, context.statics);
  if (op.format.isTable()) return lowerTable(builder, op, context.statics);
  return op.format.activations == ActivationMode::Static ? lowerStatic(builder, op, context)
                                                         : lowerDynamic(builder, op, context);
}

}  // namespace

void lowerGraph(Graph& graph, const std::vector<PlacedOp>& placed, const LoweringContext& context) {
  // Nothing is replaced during the walk, so that an op's operands can still be asked for their qparams.
  std::vector<std::pair<Value*, Value*>> replacements;
  for (const PlacedOp& op : placed) {
    const Lowered lowered = lowerOp(op, context);
    if (op.layer) op.layer->report.kernel = lowered.kernel;
    for (size_t i = 0; i < lowered.outputs.size(); ++i)
      replacements.emplace_back(op.output ? op.output : op.node->output(i), lowered.outputs[i]);
  }
  for (const auto& [old, value] : replacements) old->replaceAllUsesWith(value);
  context.checks.dropBetweenKernels(graph);
  // These change their input, which would keep them, and all before them, alive.
  for (const PlacedOp& op : placed) {
    if (op.activation) makeFunctional(op.activation);
    if (op.layer) makeFunctional(op.node);
  }
  removeDeadCode(graph);
}

}  // namespace jitquant
