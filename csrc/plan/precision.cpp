#include "plan/precision.h"

#include "ops/conv.h"
#include "ops/guards.h"
#include "ops/table.h"

namespace jitquant {
namespace {

using enum Precision;

bool isLookup(const Op& op) {
  return op.family == Family::Embedding || op.family == Family::Bag;
}

bool isTable(Precision precision) {
  return precision == Table8 || precision == Table4;
}

Choice fromQConfig(const Op& op, const Scheme& scheme, Mode mode) {
  if (scheme.weight.tableBits > 0) return {scheme.weight.tableBits == 4 ? Table4 : Table8};
  if (isLookup(op))
    return {Float, "its qconfig is not one for tables, such as float_qparams_weight_only_qconfig"};
  if (scheme.weight.dtype == at::kHalf) return {Float16};
  return {mode == Mode::Dynamic || scheme.activation.dynamic ? Dynamic : Static};
}

Choice tunedDefault(Node* node, const Op& op, Mode mode, StaticValues& statics) {
  if (isLookup(op)) return {Table8};
  if (mode != Mode::Auto) return {mode == Mode::Static ? Static : Dynamic};
  if (op.rule == Rule::Weighted && op.family != Family::Conv) return {Dynamic};
  const auto conv = convOf(node, statics);
  if (conv && !hasFastKernel(*conv))
    return {Float, "the int8 kernel for this grouped shape is slower than float"};
  return {Static};
}

Reason checkKernelExists(const Op& op, Precision precision) {
  if (isLookup(op) != isTable(precision)) {
    return isLookup(op) ? "a table can only be table8 or table4"
                        : "table8, table4 and their qconfigs are for embedding tables only";
  }
  const bool recurrent = op.family == Family::Recurrent || op.family == Family::Cell;
  if (precision == Static && recurrent) return "a recurrent layer has only a dynamic kernel";
  if ((precision == Dynamic || precision == Float16) && !recurrent && op.family != Family::Linear) {
    return "it has only a static kernel, which needs calibration";
  }
  return std::nullopt;
}

Reason checkScheme(const Op& op, const Scheme& scheme, Precision precision) {
  if (precision == Static &&
      (scheme.activation.dtype != at::kQUInt8 || scheme.activation.axis || scheme.activation.placeholder)) {
    return "its qconfig must observe activations as quint8, per tensor";
  }
  if (op.rule != Rule::Weighted || (precision != Static && precision != Dynamic)) return std::nullopt;
  if (scheme.weight.dtype != at::kQInt8 || scheme.weight.placeholder)
    return "its qconfig must observe weights as qint8";
  if (scheme.weight.axis.value_or(0) != 0) return "its qconfig must have the weight's channels on axis 0";
  return scheme.weight.symmetric ? Reason() : guardAsymmetricWeight();
}

}  // namespace

void choosePrecision(Layer& layer, const Settings& settings, const Choice* choice, StaticValues& statics) {
  if (layer.scheme == kNoScheme) return layer.decline("its qconfig is None, or no qconfig covers it");
  Node* node = layer.node;
  const Op& op = *opOf(node);
  const Scheme& scheme = settings.schemes[layer.scheme];
  Choice wish = choice               ? *choice
                : settings.isTuned() ? tunedDefault(node, op, settings.mode, statics)
                                     : fromQConfig(op, scheme, settings.mode);
  if (wish.precision == Float) return layer.decline(wish.reason);

  const bool isProduct =
      choice && wish.precision == Dynamic && settings.isTuned() && canBeProduct(node, statics);
  Reason reason = isProduct ? Reason() : checkKernelExists(op, wish.precision);
  if (!reason) reason = checkScheme(op, scheme, wish.precision);
  if (!reason) reason = guardOf(node, statics);
  if (!reason && wish.precision == Float16) reason = guardFloat16(node, statics);
  if (reason) return layer.decline(*reason);
  // Two 4-bit values share a byte.
  if (wish.precision == Table4 && statics.tensor(node->input(0))->size(1) % 2 != 0) wish.precision = Table8;
  layer.report.precision = wish.precision;
  layer.report.reason.clear();
}

}  // namespace jitquant
