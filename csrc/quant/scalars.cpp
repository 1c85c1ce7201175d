#include "quant/scalars.h"

#include "ops/activation.h"
#include "ops/table.h"

namespace jitquant {
namespace {

constexpr double kMaxWidening = 8;

// A sum moves the zero point, and widens the range if it must. A product changes the scale.
constexpr const char* kShiftedQParams = R"(
def f(scale: float, zero_point: int, term: float) -> Tuple[float, int]:
    shifted = zero_point - int(round(term / scale))
    return float(max(shifted, 255) - min(shifted, 0)) / 255.0 * scale, min(max(shifted, 0), 255)
)";
constexpr const char* kScaledQParams = R"(
def f(scale: float, zero_point: int, factor: float) -> Tuple[float, int]:
    return scale * abs(factor), zero_point + int(factor < 0.0) * (255 - 2 * zero_point)
)";

std::optional<double> constantScalar(Node* node, StaticValues& statics) {
  return statics.isLate(node->input(1)) ? std::nullopt : statics.number(node->input(1));
}

}  // namespace

bool isScalarSum(Node* node) {
  return opOf(node)->schema == "aten::add.Scalar";
}

Reason guardScalarValue(Node* node, StaticValues& statics) {
  if (isScalarSum(node) && feedsSensitiveOp(node->output()))
    return "it feeds an op that a rounded constant would upset";
  return std::isfinite(constantScalar(node, statics).value_or(0)) ? Reason() : "its scalar is not finite";
}

Reason guardScalar(Node* node, Value* quantized, StaticValues& statics) {
  if (auto reason = guardScalarValue(node, statics)) return reason;
  const auto number = constantScalar(node, statics);
  if (!number) return "its scalar is not constant";
  if (!isScalarSum(node)) return *number != 0 ? Reason() : "it multiplies by zero";
  const auto known = knownQParams(quantized, statics);
  if (!known) return std::nullopt;
  const double steps = std::abs(*number) / known->scale;
  if (steps > 0 && steps < 1) return "its scalar is smaller than one int8 step";
  return steps <= kMaxWidening * UInt8QParams::kQMax ? Reason()
                                                     : "its scalar is far larger than the tensor's range";
}

QParamValues scalarQParams(Builder& builder, Node* node, Value* quantized, StaticValues& statics) {
  const auto known = knownQParams(quantized, statics);
  double number = *statics.number(node->input(1));
  if (known && isScalarSum(node)) {  // the kernel adds a whole number of steps
    number = std::nearbyint(number / known->scale) * known->scale;
    Builder before = Builder::before(node);
    node->replaceInput(
        1,
        before.constant(isTensor(node->input(1)) ? IValue(at::scalar_tensor(number, at::kDouble)) : number));
  }
  QParamValues qparams = known ? uint8QParams(builder, *known) : qparamsOfTensor(builder, quantized);
  Node* both = builder
                   .script(isScalarSum(node) ? kShiftedQParams : kScaledQParams,
                           {qparams.scale, qparams.zeroPoint, number})
                   ->node();
  if (!known) return {both->input(0), both->input(1), nullptr, qparams.dtype};
  return uint8QParams(
      builder, {*statics.number(both->input(0)), static_cast<int64_t>(*statics.number(both->input(1)))});
}

}  // namespace jitquant
