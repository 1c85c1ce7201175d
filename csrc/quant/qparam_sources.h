// Where the qparams of our own pipeline come from: constants, or calls that the device makes.
#pragma once

#include "quant/channel_qparams.h"
#include "quant/error_feedback.h"
#include "quant/pairs.h"

namespace jitquant {

class QParamSource {
 public:
  virtual ~QParamSource() = default;

  // Whether the device quantizes, so that no weight or qparam is known yet.
  virtual bool isOnDevice() const { return false; }

  virtual QParamValues activation(Builder& builder, int64_t probe) = 0;

  // Vectors of scales and zero points, with one element if the scheme is per tensor.
  virtual QParamValues weight(Builder& builder, Value* weight, const Layer& layer) = 0;

  // A bias that makes up for the mean error of the rounded weight, if the means of the inputs are known.
  virtual std::optional<at::Tensor> correctedBias(const Layer&, Value* /*weight*/, Value* /*scale*/) {
    return std::nullopt;
  }

  // For a static layer's input, if there are statistics for each channel.
  virtual std::optional<ChannelQParams> channelQParams(const Layer&) { return std::nullopt; }
  virtual std::optional<Covariance> inputCovariance(const Layer&) { return std::nullopt; }
  virtual at::Tensor outputRange(const Layer&) { return {}; }
  // The mean number of elements that a call of the layer reads; 0 if that is not known.
  virtual double typicalInputSize(const Layer&) { return 0; }
};

class CalibratedSource : public QParamSource {
 public:
  CalibratedSource(const Layers& layers, const Settings& settings, Calibration& calibration,
                   StaticValues& statics)
      : layers_(layers), settings_(settings), calibration_(calibration), statics_(statics) {}

  QParamValues activation(Builder& builder, int64_t probe) override;
  QParamValues weight(Builder& builder, Value* weight, const Layer& layer) override;
  std::optional<at::Tensor> correctedBias(const Layer& layer, Value* weight, Value* scale) override;
  std::optional<ChannelQParams> channelQParams(const Layer& layer) override;
  std::optional<Covariance> inputCovariance(const Layer& layer) override;
  at::Tensor outputRange(const Layer& layer) override;
  double typicalInputSize(const Layer& layer) override;

 private:
  QParams chooseWeightQParams(const at::Tensor& weight, const Layer& layer) const;

  const Layers& layers_;
  const Settings& settings_;
  Calibration& calibration_;
  StaticValues& statics_;
  std::optional<InputQParams> inputQParams_;
  std::optional<InputCovariances> inputCovariances_;
  std::map<std::tuple<size_t, int64_t, bool>, QParams> weights_;  // so that a shared weight is packed once
  std::map<std::pair<size_t, size_t>, at::Tensor>
      biases_;  // likewise, from the first method that has the layer
};

class DeviceSource : public QParamSource {
 public:
  // `bookkeeping` is the root's attribute `name`.
  DeviceSource(const Settings& settings, Module bookkeeping, std::string name)
      : settings_(settings), bookkeeping_(std::move(bookkeeping)), name_(std::move(name)) {}

  bool isOnDevice() const override { return true; }
  QParamValues activation(Builder& builder, int64_t probe) override;
  QParamValues weight(Builder& builder, Value* weight, const Layer& layer) override;

 private:
  const Settings& settings_;
  Module bookkeeping_;
  std::string name_;
};

}  // namespace jitquant
