#include "quant/error_feedback.h"

namespace jitquant {
namespace {

// Other inputs may vary where calibration's did not. So each channel is given noise of its own: more if there
// are few pixels to go by, and enough that no weight moves far because its channel was quiet.
at::Tensor damped(const at::Tensor& moments, double pixels) {
  constexpr double kShareOfMean = 0.1, kLeastNoise = 1e-200;
  const at::Tensor squares = moments.diagonal(0, 1, 2),
                   noise = squares * (static_cast<double>(moments.size(1)) / pixels) +
                           kShareOfMean * squares.mean(1, true) + kLeastNoise;
  return moments + at::diag_embed(noise);
}

// The upper triangular U, with ones on its diagonal, for which the matrix is U D U^T with a diagonal D.
at::Tensor unitUpperFactor(const at::Tensor& matrices) {
  const at::Tensor upper = at::linalg_cholesky(matrices.flip({1, 2})).flip({1, 2});
  return upper / upper.diagonal(0, 1, 2).unsqueeze(1);
}

}  // namespace

bool takesErrorFeedback(const Layer& layer, StaticValues& statics) {
  const auto conv = layer.node ? convOf(layer.node, statics) : std::nullopt;
  return conv && conv->dims > 1 && conv->groups == 1 && !conv->transposed && !layer.hasLearnedQParams;
}

InputCovariances inputCovariancesOf(const Layers& layers, const Calibration& calibration,
                                    StaticValues& statics) {
  std::map<size_t, std::vector<const Layer*>> byWeight;
  for (const Layer& layer : layers) {
    if (!layer.probes.empty() && takesErrorFeedback(layer, statics))
      byWeight[*statics.identity(layer.node->input(1))].push_back(&layer);
  }
  InputCovariances covariances;
  for (const auto& sharers : std::views::values(byWeight)) {
    const Conv conv = *convOf(sharers[0]->node, statics);
    std::optional<Covariance> all;
    for (std::set<int64_t> probes; const Layer* layer : sharers) {
      const auto own = calibration.covariance(layer->probes[0], conv.dims);
      if (own && own->channels() == conv.inputChannels && probes.insert(layer->probes[0]).second)
        all = all ? all->merged(*own) : own;
    }
    if (!all) continue;
    for (const Layer* layer : sharers) covariances.emplace(layer, *all);
  }
  return covariances;
}

ErrorFeedback errorFeedbackFor(const Covariance& input, const at::Tensor& factors,
                               const runtime::Geometry& geometry) {
  constexpr double kMaxCorrelation = 0.9;
  const at::Tensor shares =
      unitUpperFactor(damped(input.secondMoments(factors), input.count())).to(at::kFloat).contiguous();
  const float* first = shares.const_data_ptr<float>();
  ErrorFeedback feedback{input.channels(), shares.size(1), {first, first + shares.numel()}};
  const std::array<double, 3> correlations = input.neighbourCorrelations();
  for (size_t axis = 0; axis < feedback.axes.size(); ++axis) {
    const runtime::Window& window = geometry.windows[axis];
    feedback.axes[axis] = {window.size,
                           static_cast<float>(std::pow(std::clamp(correlations[axis], 0.0, kMaxCorrelation),
                                                       static_cast<double>(window.dilation)))};
  }
  return feedback;
}

}  // namespace jitquant
