#include "backend/torch/fallback.h"

#include "ops/guards.h"
#include "ops/table.h"
#include "quant/pairs.h"

namespace jitquant {
namespace {

// qnnpack's add asserts that each input scale is within 2^-14 and 2^8 of the output scale.
constexpr const char* kScalesFit = R"(
def f(a: float, b: float, out: float) -> bool:
    return (max(a, b) < 255.0 * out) & (min(a, b) * 16000.0 > out)
)";

// With one position, or one channel, a tensor is both contiguous and channels-last, and the kernels mix the
// two up.
constexpr const char* kHasPositions = R"(
def f(x: Tensor) -> bool:
    return x.numel() > x.size(0) * x.size(1)
)";

constexpr const char* kHasChannels = "def f(x: Tensor):\n    return x.size(1) > 1";

// By a fraction, the kernels do not always pick the inputs that float picks.
constexpr const char* kAreWhole = R"(
def f(factors: Optional[List[float]]) -> bool:
    whole = True
    if factors is not None:
        for factor in factors:
            whole = whole & (factor % 1.0 == 0.0)
    return whole
)";
constexpr const char* kGivesSize = R"(
def f(factor: Optional[float], x: Tensor, size: List[int], dim: int) -> bool:
    return factor is None or factor * x.size(dim) == float(size[dim])
)";

Value* scaleOf(Builder& builder, Value* quantized, StaticValues& statics) {
  Node* origin = qparamsOrigin(quantized);
  const bool isStatic = origin && statics.isStatic(origin->input(1));
  return isStatic ? builder.reuse(origin->input(1)) : qparamsOfTensor(builder, quantized).scale;
}

std::vector<Value*> conditionsOfSpatialOp(Builder& builder, Node* node, Value* batch, StaticValues& statics) {
  const Op& op = *opOf(node);
  std::vector<Value*> conditions{
      builder.script("def f(x: Tensor, rank: int):\n    return x.dim() == rank", {batch, op.spatialDims + 2}),
      builder.script(kHasPositions, {batch})};
  if (Value* size = argument(node, "kernel_size")) {  // the kernels take an input smaller than their window
    const std::vector<int64_t> window = *statics.ints(size);
    Value* spacing = argument(node, "dilation");
    for (int64_t d = 0; d < op.spatialDims; ++d) {
      const int64_t reach = (window[d] - 1) * (spacing ? (*statics.ints(spacing))[d] : 1);
      conditions.push_back(
          builder.script("def f(x: Tensor, dim: int, reach: int):\n    return x.size(dim) > reach",
                         {batch, d - op.spatialDims, reach}));
    }
  }
  if (is(node, "aten::upsample_nearest3d"))  // at the same size, it can leave a single channel unwritten
    conditions.push_back(builder.script(kHasChannels, {batch}));
  if (Value* factors = argument(node, "scale_factors"); !isNone(factors, statics))
    conditions.push_back(builder.script(kAreWhole, {factors}));
  for (const auto& [name, dim] : {std::pair{"scales_d", -3}, {"scales_h", -2}, {"scales_w", -1}}) {
    if (Value* factor = argument(node, name); !isNone(factor, statics))
      conditions.push_back(builder.script(kGivesSize, {factor, batch, argument(node, "output_size"), dim}));
  }
  return conditions;
}

// Under which the kernel is right.
std::vector<Value*> conditionsOf(Builder& builder, const PlacedOp& op, const std::vector<Value*>& inputs,
                                 StaticValues& statics) {
  const Op& row = *opOf(op.node);
  if (row.spatialDims > 0) return conditionsOfSpatialOp(builder, op.node, inputs[0], statics);
  if (row.schema == "aten::group_norm" || row.schema == "aten::instance_norm")
    return {builder.script(kHasPositions, {inputs[0]}), builder.script(kHasChannels, {inputs[0]})};
  if (row.family == Family::BatchNorm)
    return {builder.script("def f(x: Tensor):\n    return x.dim() <= 5", {inputs[0]})};
  // On an empty tensor, qnnpack's hardswish crashes, and pixel_unshuffle gives another shape than in float.
  if (row.schema == "aten::hardswish" || row.schema == "aten::pixel_unshuffle")
    return {builder.script("def f(x: Tensor):\n    return x.numel() > 0", {inputs[0]})};
  if (row.schema != "aten::add.Tensor") return {};
  Value* fits =
      builder.script(kScalesFit, {scaleOf(builder, inputs[0], statics), scaleOf(builder, inputs[1], statics),
                                  builder.reuse(op.outputQParams.scale)});
  return statics.number(fits) == 1 ? std::vector<Value*>() : std::vector{fits};
}

Value* runInFloat(Builder& builder, const PlacedOp& op, const std::vector<Value*>& inputs) {
  std::vector<Value*> operands = op.node->inputs().vec();
  for (size_t i = 0; i < inputs.size(); ++i)
    operands[i] = builder.contiguous(insertDequantize(builder, inputs[i]));
  Value* result = builder.repeat(op.node, operands)->output();
  if (!op.layer) return insertQuantize(builder, result, qparamsOfTensor(builder, inputs[0]));
  if (op.bounds.low == 0) result = builder.call("aten::relu", {result});
  return insertQuantize(builder, result,
                        {builder.reuse(op.outputQParams.scale), builder.reuse(op.outputQParams.zeroPoint),
                         nullptr, builder.constant(at::kQUInt8)});
}

}  // namespace

Value* withFloatFallback(Builder& builder, const PlacedOp& op, const std::vector<Value*>& inputs,
                         StaticValues& statics, const Builder::Arm& kernel) {
  Value* suits = nullptr;
  for (Value* condition : conditionsOf(builder, op, inputs, statics))
    suits = suits ? builder.call("aten::__and__", {suits, condition}, c10::BoolType::get()) : condition;
  return suits ? builder.select(suits, kernel, [&](Builder& arm) { return runInFloat(arm, op, inputs); })
               : kernel(builder);
}

}  // namespace jitquant
