#include "quant/precision.h"

#include "ops/conv.h"
#include "ops/table.h"
#include "quant/flow.h"

namespace jitquant {
namespace {

Choice fromQConfig(const Op& op, const Scheme& scheme, Mode mode) {
  using enum Precision;
  if (scheme.weight.tableBits > 0) return {scheme.weight.tableBits == 4 ? Table4 : Table8};
  if (op.isLookup())
    return {Float, "its qconfig is not one for tables, such as float_qparams_weight_only_qconfig"};
  if (scheme.weight.dtype == at::kHalf) return {Float16};
  return {mode == Mode::Dynamic || scheme.activation.dynamic ? Dynamic : Static};
}

Choice tunedDefault(const Layer& layer, Mode mode, const Backend& backend, StaticValues& statics) {
  if (layer.hasLearnedQParams && mode != Mode::Dynamic) return {Precision::Static};
  if (mode == Mode::Auto || opOf(layer.node)->isLookup()) return backend.fastest(layer, statics);
  if (mode == Mode::Static) return {Precision::Static};
  const auto conv = backend.capabilities().perWindowConvolutions ? convOf(layer.node, statics) : std::nullopt;
  if (!conv) return {Precision::Dynamic};
  if (conv->dims == 1 && conv->inputChannels == 1)
    return {Precision::Float,
            "it filters a raw signal, and only calibration can show whether 8 bits will do"};
  return {Precision::PerRow};
}

// Whether the node is a convolution that can have this precision as a linear layer on its im2col rows.
bool runsAsGemm(Node* node, Precision precision, StaticValues& statics) {
  if (precision == Precision::Dynamic) return canBeProduct(node, statics);
  const auto conv = precision == Precision::PerRow ? convOf(node, statics) : std::nullopt;
  return conv && !conv->transposed && conv->groups == 1 && conv->paddingMode.empty();
}

Reason checkKind(const Op& op, const Format& format) {
  if (op.rule != Rule::Weighted && format.activations == ActivationMode::Float &&
      format.weights == WeightFormat::Int8)
    return "it has no weight";
  if (op.isLookup() == format.isTable()) return std::nullopt;
  return op.isLookup() ? "a table can only be table8 or table4"
                       : "table8, table4 and their qconfigs are for embedding tables only";
}

Reason checkScheme(const Op& op, const Scheme& scheme, const Format& format, const Backend& backend) {
  if (format.activations == ActivationMode::Static &&
      (scheme.activation.dtype != at::kQUInt8 || scheme.activation.axis || scheme.activation.placeholder)) {
    return "its qconfig must observe activations as quint8, per tensor";
  }
  if (op.rule != Rule::Weighted || format.weights != WeightFormat::Int8) return std::nullopt;
  if (scheme.weight.dtype != at::kQInt8 || scheme.weight.placeholder)
    return "its qconfig must observe weights as qint8";
  if (scheme.weight.axis.value_or(0) != 0) return "its qconfig must have the weight's channels on axis 0";
  return scheme.weight.symmetric ? Reason() : backend.capabilities().whySymmetricWeights;
}

}  // namespace

void choosePrecision(Layer& layer, const Settings& settings, const Choice* choice, const Backend& backend,
                     StaticValues& statics) {
  if (layer.scheme == kNoScheme) return layer.decline("its qconfig is None, or no qconfig covers it");
  Node* node = layer.node;
  const Op& op = *opOf(node);
  const Scheme& scheme = settings.schemes[layer.scheme];
  Choice wish = choice               ? *choice
                : settings.isTuned() ? tunedDefault(layer, settings.mode, backend, statics)
                                     : fromQConfig(op, scheme, settings.mode);
  if (wish.precision == Precision::Float) return layer.decline(wish.reason);
  layer.mayBeQuantized = true;

  if (choice && wish.precision == Precision::Dynamic && op.family == Family::Conv &&
      backend.capabilities().perWindowConvolutions)
    wish.precision = Precision::PerRow;
  const Format format = formatOf(wish.precision);
  const bool becomesLinear = choice && settings.isTuned() && runsAsGemm(node, wish.precision, statics);
  Reason reason = checkKind(op, format);
  if (!reason && format.weights == WeightFormat::Int4 && op.family != Family::Linear)
    reason = "only a linear layer can be int4";
  if (!reason && !becomesLinear) reason = backend.lacksKernel(node, format);
  if (!reason) reason = checkScheme(op, scheme, format, backend);
  if (!reason) reason = whyNot(node, format, backend, statics);
  if (reason) return layer.decline(*reason);

  if (wish.precision == Precision::Dynamic) wish.precision = backend.capabilities().dynamicPrecision;
  // Two 4-bit values share a byte.
  if (wish.precision == Precision::Table4 && statics.tensor(node->input(0))->size(1) % 2 != 0)
    wish.precision = Precision::Table8;
  layer.report.precision = wish.precision;
  layer.report.reason.clear();
}

}  // namespace jitquant
