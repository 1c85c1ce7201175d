#include "quant/qparam_sources.h"

#include "ir/marks.h"
#include "observe/resettable.h"
#include "ops/conv.h"
#include "quant/rounding.h"

namespace jitquant {
namespace {

QParamValues deferred(const QParamValues& qparams) {
  markDeferred(qparams.scale->node()->input());
  return qparams;
}

}  // namespace

QParamValues CalibratedSource::activation(Builder& builder, int64_t probe) {
  return uint8QParams(builder, calibration_.grid(probe));
}

QParamValues CalibratedSource::weight(Builder& builder, Value* weight, const Layer& layer) {
  const auto [entry, isNew] = weights_.try_emplace({*statics_.identity(weight), layer.scheme});
  if (isNew) {
    const at::Tensor tensor = *statics_.tensor(weight);
    const auto& observers = settings_.schemes[layer.scheme].observers;
    const std::string path = "weight of " + layer.report.name;
    entry->second = observers ? observeOnce(observers->weight, tensor, path) : pairSafeRows(tensor);
    const int64_t count = entry->second.scale.numel();
    if (settings_.schemes[layer.scheme].weight.axis && count != tensor.size(0)) {
      fail("calculate_qparams of observer '", path, "' returned ", count, " scales for ", tensor.size(0),
           " channels");
    }
  }
  return {builder.constant(entry->second.scale), builder.constant(entry->second.zeroPoint)};
}

std::optional<at::Tensor> CalibratedSource::correctedBias(const Layer& layer, Value* weight, Value* scale) {
  const auto conv = convOf(layer.node, statics_);
  const auto means = conv && !conv->transposed && conv->paddingMode.empty()
                         ? calibration_.channelMeans(layer.probes[0], conv->dims + 2)
                         : std::nullopt;
  if (!means || means->values.numel() != conv->inputChannels) return std::nullopt;
  at::Tensor& bias =
      biases_[{*statics_.identity(weight), *statics_.identity(layer.node->input(2)), layer.probes[0]}];
  if (!bias.defined()) {
    bias = -meanRoundingError(*statics_.tensor(weight), *statics_.tensor(scale), *means, *conv);
    if (const auto original = statics_.tensor(layer.node->input(2))) bias += original->detach();
  }
  return bias;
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
