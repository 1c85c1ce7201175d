#include "quant/qparam_sources.h"

#include "ir/marks.h"
#include "observe/resettable.h"
#include "ops/conv.h"
#include "quant/rounding.h"
#include "quant/workload.h"

namespace jitquant {
namespace {

QParamValues deferred(const QParamValues& qparams) {
  markDeferred(qparams.scale->node()->input());
  return qparams;
}

}  // namespace

QParamValues CalibratedSource::activation(Builder& builder, int64_t probe) {
  return uint8QParams(builder, calibration_.qparams(probe));
}

QParams CalibratedSource::chooseWeightQParams(const at::Tensor& weight, const Layer& layer) const {
  const Scheme& scheme = settings_.schemes[layer.scheme];
  if (scheme.observers) {
    const std::string path = "weight of " + layer.report.name;
    const QParams qparams = observeOnce(scheme.observers->weight, weight, path);
    if (scheme.weight.axis && qparams.scale.numel() != weight.size(0)) {
      fail("calculate_qparams of observer '", path, "' returned ", qparams.scale.numel(), " scales for ",
           weight.size(0), " channels");
    }
    return qparams;
  }
  const bool isWeightOnly = layer.has(Precision::WeightOnly);
  const QParams own = isWeightOnly ? fullRangeRows(weight) : pairSafeRows(weight);
  const auto learned = layer.hasLearnedQParams ? existingRowScales(weight) : std::nullopt;
  if (!learned) return own;
  const auto input =
      layer.has(Precision::Static) ? calibration_.learnedQParams(layer.probes[0]) : std::nullopt;
  const bool hasRoom = isWeightOnly || (input && input->qmax <= UInt8QParams::kQMax / 2) ||
                       (learned->scale >= own.scale).all().item<bool>();
  return hasRoom ? *learned : own;
}

QParamValues CalibratedSource::weight(Builder& builder, Value* weight, const Layer& layer) {
  const auto [entry, isNew] =
      weights_.try_emplace({*statics_.identity(weight), layer.scheme, layer.has(Precision::WeightOnly)});
  if (isNew) entry->second = chooseWeightQParams(*statics_.tensor(weight), layer);
  return {builder.constant(entry->second.scale), builder.constant(entry->second.zeroPoint)};
}

std::optional<at::Tensor> CalibratedSource::correctedBias(const Layer& layer, Value* weight, Value* scale) {
  const auto conv = convOf(layer.node, statics_);
  const auto means = conv && !conv->transposed && conv->paddingMode.empty()
                         ? calibration_.channels(layer.probes[0], conv->dims)
                         : std::nullopt;
  if (!means || means->stats.channels() != conv->inputChannels) return std::nullopt;
  at::Tensor& bias = biases_[{*statics_.identity(weight), *statics_.identity(layer.node->input(2))}];
  if (!bias.defined()) {
    bias = -meanRoundingError(*statics_.tensor(weight), *statics_.tensor(scale), *means, *conv);
    if (const auto original = statics_.tensor(layer.node->input(2))) bias += original->detach();
  }
  return bias;
}

std::optional<ChannelQParams> CalibratedSource::channelQParams(const Layer& layer) {
  if (!inputQParams_) inputQParams_ = chooseChannelQParams(layers_, calibration_, statics_);
  const auto found = inputQParams_->find(&layer);
  return found == inputQParams_->end() ? std::nullopt : std::optional(found->second);
}

std::optional<Covariance> CalibratedSource::inputCovariance(const Layer& layer) {
  if (!inputCovariances_) inputCovariances_ = inputCovariancesOf(layers_, calibration_, statics_);
  const auto found = inputCovariances_->find(&layer);
  return found == inputCovariances_->end() ? std::nullopt : std::optional(found->second);
}

at::Tensor CalibratedSource::outputRange(const Layer& layer) {
  return outputRangeOf(layer, calibration_, statics_);
}

double CalibratedSource::typicalInputSize(const Layer& layer) {
  return layer.probes.empty() ? 0 : elementsAt(layer.probes[0], calibration_);
}

QParamValues DeviceSource::activation(Builder& builder, int64_t probe) {
  Value* observer = builder.readPath(c10::str(name_, ".", probeName(probe), ".observer"));
  const QParamValues tensors = deferred(qparamsFromCall(builder, observer, "calculate_qparams"));
  return {builder.call("aten::Float", {tensors.scale}, c10::FloatType::get()),
          builder.call("aten::Int", {tensors.zeroPoint}, c10::IntType::get()), nullptr,
          builder.constant(at::kQUInt8)};
}

QParamValues DeviceSource::weight(Builder& builder, Value* weight, const Layer& layer) {
  const std::string measurer = "weight_observer_" + std::to_string(layer.scheme);
  if (!bookkeeping_.hasattr(measurer))
    bookkeeping_.register_module(
        measurer, weightMeasurer(bookkeeping_, settings_.schemes[layer.scheme].observers->weight));
  return deferred(qparamsFromCall(builder, builder.readPath(joinPath(name_, measurer)), "measure", {weight}));
}

}  // namespace jitquant
