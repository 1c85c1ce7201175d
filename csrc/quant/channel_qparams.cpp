#include "quant/channel_qparams.h"

#include <numbers>

#include "ops/conv.h"
#include "ops/table.h"
#include "quant/groups.h"

namespace jitquant {
namespace {

struct Ranges {
  at::Tensor low, high;

  at::Tensor spans() const { return high - low; }
};

// The share of its span by which each channel may yet grow. With an exponential tail, the largest of n values
// is ln(n) times their mean, and the range with the least error in 8 bits is 11 times that mean. So a channel
// that is rarely active, as in the last layers of a classifier, needs several times the range that it showed.
at::Tensor expectedGrowth(const ChannelStats& stats, const Ranges& seen) {
  // Neighbouring pixels or tokens are correlated, so several count as one.
  constexpr double kBestRangeInMeans = 11.2, kValuesPerIndependentOne = 4;
  const at::Tensor aboveLow = stats.mean() - seen.low,
                   mean = at::where(seen.low < 0, at::minimum(aboveLow, seen.high - stats.mean()), aboveLow);
  // This is n / ln(n), for the n values that are active.
  const at::Tensor ratio = (stats.count() / kValuesPerIndependentOne * mean / seen.spans())
                               .nan_to_num(0)
                               .clamp_min(std::numbers::e);
  return kBestRangeInMeans / (ratio * ratio.log()).log() - 1;
}

// Calibration shows few values of one channel, so each gets room on both sides, as far as any channel went.
Ranges withHeadroom(const ChannelStats& stats) {
  constexpr double kMargin = 0.5, kMinShare = 0.25, kEnoughValues = 256;
  const at::Tensor low = stats.low().clamp_max(0), high = stats.high().clamp_min(0), spans = high - low;
  const double lowest = low.min().item<double>(), highest = high.max().item<double>();
  if (stats.count() < kEnoughValues)
    return {at::full_like(low, (1 + kMargin) * lowest), at::full_like(high, (1 + kMargin) * highest)};
  // A channel that calibration saw little of may come alive.
  const at::Tensor alive = spans.masked_select(spans > 0);
  const double typical = alive.numel() > 0 ? alive.median().item<double>() : 0;
  const at::Tensor margins = at::maximum(spans * expectedGrowth(stats, {low, high}).clamp_min(kMargin),
                                         (kMinShare * typical - spans).clamp_min(0));
  return {(low - margins).clamp_min(lowest), (high + margins).clamp_max(highest)};
}

// Predicts the noise that rounding a layer's input and weights adds to its result, as if all were
// independent.
class RoundingNoise {
 public:
  RoundingNoise(Node* layer, const at::Tensor& shares, StaticValues& statics) : shares_(shares) {
    const auto conv = convOf(layer, statics);
    const at::Tensor weight = statics.tensor(layer->input(1))->detach();
    const int64_t groups = conv ? conv->groups : 1;
    // [group][output][input][tap]
    at::Tensor grouped = weight.reshape({groups, weight.size(0) / groups, weight.size(1), -1});
    if (conv && conv->transposed) grouped = grouped.transpose(1, 2);
    sizes_ = grouped.abs().amax(3);
    energies_ = grouped.square().sum({1, 3}).flatten().to(at::kDouble);
    taps_ = static_cast<double>(grouped.size(3));
  }

  double with(const at::Tensor& factors) const {
    constexpr double kTypicalLargestWeight = 80, kDeviationsInSpan = 12;
    const int64_t groups = sizes_.size(0);
    const at::Tensor steps = (sizes_ * factors.to(at::kFloat).view({groups, 1, -1})).amax(2).to(at::kDouble) /
                             kTypicalLargestWeight;
    const at::Tensor variances = (shares_ / factors / kDeviationsInSpan).square().view({groups, -1}).sum(1);
    return ((energies_ * (factors / UInt8QParams::kQMax).square()).sum() +
            taps_ * (steps.square().sum(1) * variances).sum())
        .item<double>();
  }

 private:
  at::Tensor shares_, sizes_, energies_;
  double taps_;
};

// A finer scale is likelier to cut off values that calibration did not see, so each channel gets the coarsest
// that is not much noisier than the best.
at::Tensor chooseFactors(const at::Tensor& shares, const RoundingNoise& noise) {
  constexpr double kTolerance = 2.5;
  std::vector<std::pair<at::Tensor, double>> candidates;
  for (const double power : {0.25, 0.5, 0.75, 1.0}) {
    for (double floor = 1; floor > 1e-4; floor /= 2) {
      const at::Tensor factors = shares.pow(power).clamp_min(floor);
      candidates.emplace_back(factors, noise.with(factors));
      if (factors.min().item<double>() > floor) break;
    }
  }
  const double best = std::ranges::min(std::views::values(candidates));
  std::erase_if(candidates, [&](const auto& candidate) { return candidate.second > kTolerance * best; });
  if (candidates.empty()) return at::ones_like(shares);
  return std::ranges::max(std::views::keys(candidates), {},
                          [](const at::Tensor& factors) { return factors.log().sum().item<double>(); });
}

void chooseForGroup(const std::vector<const Layer*>& group, Calibration& calibration, StaticValues& statics,
                    InputQParams& chosen) {
  const auto [channels, dims] = inputLayoutOf(group[0]->node, statics);
  std::map<int64_t, Ranges> ranges;
  at::Tensor shares = at::zeros({channels}, at::kDouble);
  for (const Layer* layer : group) {
    const int64_t probe = layer->probes[0];
    const auto seen = layer->hasLearnedQParams ? std::nullopt : calibration.channels(probe, dims);
    if (!seen || seen->stats.channels() != channels) return;
    const at::Tensor spans = (ranges[probe] = withHeadroom(seen->stats)).spans();
    if (spans.max().item<double>() <= 0) return;
    shares = at::maximum(shares, spans / spans.max());
  }
  const at::Tensor factors = chooseFactors(shares, RoundingNoise(group[0]->node, shares, statics)),
                   narrowFactors = factors.to(at::kFloat);

  std::map<int64_t, ChannelQParams> byProbe;
  for (const auto& [probe, range] : ranges) {
    const double scale = UInt8QParams::spanning(0, (range.spans() / factors).max().item<double>()).scale;
    // Spare quantized values go to both sides alike, unless no channel has values there.
    const at::Tensor spare = (scale * UInt8QParams::kQMax * factors - range.spans()).clamp_min(0);
    const at::Tensor low = at::maximum(range.low - spare / 2, range.low.min()),
                     high = at::minimum(low + spare + range.spans(), range.high.max());
    const at::Tensor lowest = at::minimum(low, at::maximum(high - spare - range.spans(), range.low.min()));
    const at::Tensor zeroPoints = (-lowest / (scale * factors)).round().clamp(0, UInt8QParams::kQMax);
    byProbe[probe] = {scale, zeroPoints.to(at::kFloat), narrowFactors,
                      calibration.channels(probe, dims)->stats.mean().to(at::kFloat)};
  }
  for (const Layer* layer : group) chosen[layer] = byProbe.at(layer->probes[0]);
}

// Bias correction adds a constant, which suits a feature map. It would drown the quiet parts of a sequence,
// or of a tensor that spans orders of magnitude, and those are why such a layer is not static.
at::Tensor meansOfFeatureMap(const Layer& layer, Calibration& calibration, StaticValues& statics) {
  constexpr double kEnoughValues = 256;
  const auto [channels, dims] = inputLayoutOf(layer.node, statics);
  const auto seen =
      dims < 2 || layer.hasLearnedQParams ? std::nullopt : calibration.channels(layer.probes[0], dims);
  const auto isWide = [&](int64_t probe) { return calibration.spansTooMuch(probe); };
  if (!seen || seen->stats.channels() != channels || seen->stats.count() < kEnoughValues ||
      std::ranges::any_of(layer.probes, isWide))
    return {};
  return seen->stats.mean().to(at::kFloat);
}

}  // namespace

std::pair<int64_t, int64_t> inputLayoutOf(Node* layer, StaticValues& statics) {
  const auto conv = convOf(layer, statics);
  return conv ? std::pair(conv->inputChannels, conv->dims)
              : std::pair(statics.tensor(layer->input(1))->size(1), int64_t{0});
}

InputQParams chooseChannelQParams(const Layers& layers, Calibration& calibration, StaticValues& statics) {
  std::vector<const Layer*> readers;
  for (const Layer& layer : layers) {
    if (!layer.node || !hasRule(layer.node, Rule::Weighted) || layer.probes.empty()) continue;
    // A convolution that is quantized per window takes just the factors.
    if (layer.has(Precision::Static) || (layer.has(Precision::PerRow) && hasFamily(layer.node, Family::Conv)))
      readers.push_back(&layer);
  }
  const auto keysOf = [&](const Layer* layer) {
    return std::vector<std::pair<bool, int64_t>>{{false, layer->probes[0]},
                                                 {true, *statics.identity(layer->node->input(1))}};
  };
  InputQParams chosen;
  for (const auto& group : groupsSharingKeys(readers, keysOf))
    chooseForGroup(group, calibration, statics, chosen);
  for (const Layer& layer : layers) {
    const bool readsFloats = layer.has(Precision::PerRow) || layer.has(Precision::WeightOnly);
    if (!readsFloats || !layer.node || !hasFamily(layer.node, Family::Conv) || layer.probes.empty()) continue;
    chosen[&layer].means = meansOfFeatureMap(layer, calibration, statics);
  }
  return chosen;
}

at::Tensor outputRangeOf(const Layer& layer, Calibration& calibration, StaticValues& statics) {
  const auto conv = convOf(layer.node, statics);
  const auto seen = conv ? calibration.channels(layer.probes.back(), conv->dims) : std::nullopt;
  if (!seen || seen->stats.channels() != conv->outputChannels) return {};
  const auto [low, high] = withHeadroom(seen->stats);
  return at::stack({low, high}).to(at::kFloat);
}

}  // namespace jitquant
