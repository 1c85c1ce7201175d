#include "backend/torch/weights.h"

#include "ir/marks.h"
#include "ops/table.h"

namespace jitquant {
namespace {

constexpr const char* kRowExtremes = R"(
def f(table: Tensor, levels: int) -> Tuple[Tensor, Tensor]:
    low = table.amin([1])
    scale = (table.amax([1]) - low) / levels
    scale = scale.masked_fill(scale < 1e-20, 1.0)
    return scale, -low / scale
)";

constexpr double kLargestBiasSteps = 1 << 30;
constexpr const char* kScaleThatFitsBias = R"(
def f(bias: Tensor, input_scale: float, steps: float, channels: int) -> Tensor:
    return bias.abs().reshape([channels, -1]).amax([1]) / (input_scale * steps)
)";

RoundedWeight roundTable(Builder& builder, Value* table, const Layer& layer, const Scheme& scheme,
                         QParamSource& source) {
  const bool narrow = layer.has(Precision::Table4);
  // A 4-bit table survives a save only in the rowwise format, which finds its own qparams.
  const bool observed = !narrow && scheme.weight.floatZeroPoints && scheme.weight.tableBits == 8;
  QParamValues qparams;
  if (observed) {
    qparams = source.weight(builder, table, layer);
  } else {
    Node* both = builder.script(kRowExtremes, {table, narrow ? 15 : 255})->node();
    qparams = {both->input(0), both->input(1)};
  }
  qparams.axis = builder.constant(0);
  qparams.dtype = builder.constant(narrow ? at::kQUInt4x2 : at::kQUInt8);
  return {table, insertQuantize(builder, table, qparams), qparams, !observed};
}

// A channel whose weights are next to nothing, as batch norm can leave them, must still deliver its bias.
Value* fitBias(Builder& builder, Value* scale, Value* bias, Value* inputScale, int64_t channels,
               StaticValues& statics) {
  if (statics.get(bias)->isNone() || !statics.isStatic(inputScale)) return scale;
  if (const auto known = statics.number(inputScale)) {
    const double largestBias = statics.tensor(bias)->abs().max().item<double>();
    if (largestBias <= statics.tensor(scale)->min().item<double>() * *known * kLargestBiasSteps) return scale;
  }
  return builder.call(
      "aten::maximum",
      {scale, builder.script(kScaleThatFitsBias, {builder.unwrap(bias), builder.reuse(inputScale),
                                                  kLargestBiasSteps, channels})});
}

RoundedWeight roundToInt8(Builder& builder, Value* weight, const Layer& layer, const Scheme& scheme,
                          const WeightNeeds& needs, QParamSource& source, StaticValues& statics) {
  // If the kernel takes one scale, the observer is shown one channel.
  const bool perChannel = scheme.weight.axis && !needs.oneScale;
  Value* shown = scheme.weight.axis && !perChannel
                     ? builder.call("aten::reshape", {weight, std::vector<int64_t>{1, -1}})
                     : weight;
  QParamValues qparams = source.weight(builder, shown, layer);
  if (needs.sevenBits && !scheme.weight.sevenBits) {
    qparams.scale = builder.call("aten::mul", {qparams.scale, 2});
    qparams.zeroPoint = builder.call("aten::floor_divide", {qparams.zeroPoint, 2});
  }
  if (needs.inputScale) {
    const int64_t channels = perChannel ? statics.tensor(weight)->size(0) : 1;
    qparams.scale =
        fitBias(builder, qparams.scale, layer.node->input(2), needs.inputScale, channels, statics);
  }
  if (const auto bias =
          needs.ownsWeight ? source.correctedBias(layer, weight, qparams.scale) : std::nullopt) {
    layer.node->replaceInput(2, builder.constant(*bias));
  }
  if (perChannel) {
    qparams.axis = builder.constant(0);
  } else {
    const auto scale = statics.tensor(qparams.scale), zeroPoint = statics.tensor(qparams.zeroPoint);
    qparams.scale = scale ? builder.constant(scale->item<double>())
                          : builder.call("aten::Float", {qparams.scale}, c10::FloatType::get());
    qparams.zeroPoint = zeroPoint ? builder.constant(zeroPoint->item<int64_t>())
                                  : builder.call("aten::Int", {qparams.zeroPoint}, c10::IntType::get());
  }
  qparams.dtype = builder.constant(at::kQInt8);
  return {weight, insertQuantize(builder, weight, qparams), qparams};
}

}  // namespace

std::vector<RoundedWeight> roundWeights(const Layer& layer, const Scheme& scheme, const WeightNeeds& needs,
                                        QParamSource& source, StaticValues& statics) {
  std::vector<RoundedWeight> weights;
  for (const Use& use : weightUses(layer.node)) {
    Builder builder = Builder::before(use.user);
    Value* weight = valueOf(use);
    if (layer.format().weights == WeightFormat::Float16) {
      weights.push_back({builder.toDtype(builder.toDtype(weight, at::kHalf), at::kFloat)});
      weight = builder.call("aten::_saturate_weight_to_fp16", {weights.back().original});
    } else {
      weights.push_back(layer.format().isTable()
                            ? roundTable(builder, weight, layer, scheme, source)
                            : roundToInt8(builder, weight, layer, scheme, needs, source, statics));
      weight = insertDequantize(builder, weights.back().quantized);
    }
    use.user->replaceInput(use.offset, weight);
  }
  return weights;
}

void widenStoredWeights(const PlacedOp& op, StaticValues& statics) {
  const std::vector<Use> uses = weightUses(op.node);
  for (size_t i = 0; i < uses.size(); ++i) {
    const RoundedWeight& weight = op.weights[i];
    Builder builder = Builder::before(uses[i].user);
    std::vector<int64_t> shape(statics.tensor(weight.original)->dim(), 1);
    shape[0] = -1;
    const auto byRow = [&](Value* qparam) {
      return weight.qparams.axis ? builder.call("aten::reshape", {qparam, shape}) : qparam;
    };
    Value* levels =
        markUnpacking(builder.toDtype(builder.call("aten::int_repr", {weight.quantized}), at::kFloat));
    const auto zeroPoints = statics.tensor(weight.qparams.zeroPoint);
    if (zeroPoints ? zeroPoints->any().item<bool>() : statics.number(weight.qparams.zeroPoint) != 0)
      levels = builder.call("aten::sub", {levels, byRow(weight.qparams.zeroPoint), 1});
    uses[i].user->replaceInput(uses[i].offset,
                               builder.call("aten::mul", {levels, byRow(weight.qparams.scale)}));
  }
}

}  // namespace jitquant
