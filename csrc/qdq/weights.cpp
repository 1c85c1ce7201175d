#include "qdq/weights.h"

#include "ops/conv.h"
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
constexpr const char* kLeastScale = R"(
def f(bias: Tensor, input_scale: float, steps: float, channels: int) -> Tensor:
    return bias.abs().reshape([channels, -1]).amax([1]) / (input_scale * steps)
)";

const Symbol& rowExtremesMark() {
  static const Symbol mark = Symbol::attr("row_extremes");
  return mark;
}

Value* convert(Builder& builder, Value* value, at::ScalarType dtype) {
  return builder.call("aten::to", {value, dtype, false, false, IValue()});
}

Value* roundTable(Builder& builder, Value* table, const Layer& layer, const Scheme& scheme,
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
  Value* result = insertPair(builder, table, qparams);
  if (!observed) pairQuantize(result)->i_(rowExtremesMark(), 1);
  return result;
}

// A channel whose weights are next to nothing, as batch norm can leave them, must still deliver its bias.
Value* fitBias(Builder& builder, Value* scale, Value* bias, Value* inputScale, int64_t channels,
               StaticValues& statics) {
  if (statics.get(bias)->isNone() || !statics.isStatic(inputScale)) return scale;
  if (const auto known = statics.number(inputScale)) {
    const double largestBias = statics.tensor(bias)->abs().max().item<double>();
    if (largestBias <= statics.tensor(scale)->min().item<double>() * *known * kLargestBiasSteps) return scale;
  }
  return builder.call("aten::maximum",
                      {scale, builder.script(kLeastScale, {builder.unwrap(bias), builder.reuse(inputScale),
                                                           kLargestBiasSteps, channels})});
}

Value* roundToInt8(Builder& builder, Value* weight, const Layer& layer, const Scheme& scheme,
                   const WeightNeeds& needs, QParamSource& source, StaticValues& statics) {
  // The kernels for transposed convolutions take one scale, so the observer is shown one channel.
  const auto conv = convOf(layer.node, statics);
  const bool perChannel = scheme.weight.axis && !(conv && conv->transposed);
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
  return insertPair(builder, weight, qparams);
}

}  // namespace

void roundWeights(const Layer& layer, const Scheme& scheme, const WeightNeeds& needs, QParamSource& source,
                  StaticValues& statics) {
  for (const Use& use : weightUses(layer.node)) {
    Builder builder = Builder::before(use.user);
    Value* weight = valueOf(use);
    if (layer.has(Precision::Float16)) {
      weight = builder.call("aten::_saturate_weight_to_fp16",
                            {convert(builder, convert(builder, weight, at::kHalf), at::kFloat)});
    } else if (layer.has(Precision::Table8) || layer.has(Precision::Table4)) {
      weight = roundTable(builder, weight, layer, scheme, source);
    } else {
      weight = roundToInt8(builder, weight, layer, scheme, needs, source, statics);
    }
    use.user->replaceInput(use.offset, weight);
  }
}

bool usesRowExtremes(const Node* quantize) {
  return quantize->hasAttribute(rowExtremesMark());
}

}  // namespace jitquant
