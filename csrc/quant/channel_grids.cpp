#include "quant/channel_grids.h"

#include "ops/conv.h"
#include "ops/table.h"
#include "quant/groups.h"

namespace jitquant {
namespace {

inline double knob(const char* name, double usual) {
  const char* text = std::getenv(name);
  return text ? std::atof(text) : usual;
}

struct Ranges {
  at::Tensor low, high;

  at::Tensor spans() const { return high - low; }
};

// Calibration shows few values of one channel, so each gets room on both sides, as far as any channel went.
Ranges withHeadroom(const ChannelStats& stats, const Grid& whole) {
  const double kMargin = knob("MARGIN", 0.5), kLeastShare = knob("LEAST", 0.25), kBeyond = knob("BEYOND", 1);
  constexpr double kEnoughValues = 256;
  const at::Tensor low = stats.low().clamp_max(0), high = stats.high().clamp_min(0), spans = high - low;
  const double lowest = low.min().item<double>(), highest = high.max().item<double>();
  if (stats.count() < kEnoughValues)
    return {at::full_like(low, (1 + kMargin) * lowest), at::full_like(high, (1 + kMargin) * highest)};
  // A channel that calibration saw little of may come alive.
  const at::Tensor alive = spans.masked_select(spans > 0);
  const double typical = alive.numel() > 0 ? alive.median().item<double>() : 0;
  const at::Tensor margins = at::maximum(spans * kMargin, (kLeastShare * typical - spans).clamp_min(0));
  if (kBeyond == 0) return {(low - margins).clamp_min(whole.low()), (high + margins).clamp_max(whole.high())};
  return {(low - margins).clamp_min(lowest * kBeyond), (high + margins).clamp_max(highest * kBeyond)};
}

void chooseForGroup(const std::vector<const Layer*>& group, Calibration& calibration, StaticValues& statics,
                    ChannelGrids& grids) {
  const auto [channels, dims] = inputLayoutOf(group[0]->node, statics);
  std::map<int64_t, Ranges> ranges;
  at::Tensor shares = at::zeros({channels}, at::kDouble);
  bool mixesChannels = false;
  for (const Layer* layer : group) {
    const int64_t probe = layer->probes[0];
    const auto seen = layer->hasLearnedGrids ? std::nullopt : calibration.channels(probe, dims);
    if (!seen || seen->stats.channels() != channels) return;
    const at::Tensor spans = (ranges[probe] = withHeadroom(seen->stats, calibration.grid(probe))).spans();
    if (spans.max().item<double>() <= 0) return;
    shares = at::maximum(shares, spans / spans.max());
    const auto conv = convOf(layer->node, statics);
    mixesChannels |= !conv || !conv->isDepthwise();
  }
  // A layer that sums over channels rounds their weights on one grid, so it takes only some of the imbalance.
  constexpr double kLeastFactor = 1e-6;
  const at::Tensor factors =
                       (mixesChannels ? shares.pow(knob("POWER", 0.5)) : shares).clamp_min(kLeastFactor),
                   narrowFactors = factors.to(at::kFloat);

  std::map<int64_t, ChannelGrid> byProbe;
  for (const auto& [probe, range] : ranges) {
    const double scale = Grid::spanning(0, (range.spans() / factors).max().item<double>()).scale;
    const at::Tensor zeroPoints = (-range.low / range.spans() * Grid::kLevels).nan_to_num().round();
    byProbe[probe] = {scale, zeroPoints.to(at::kFloat), narrowFactors,
                      calibration.channels(probe, dims)->stats.mean().to(at::kFloat)};
  }
  for (const Layer* layer : group) grids[layer] = byProbe.at(layer->probes[0]);
}

}  // namespace

std::pair<int64_t, int64_t> inputLayoutOf(Node* layer, StaticValues& statics) {
  const auto conv = convOf(layer, statics);
  return conv ? std::pair(conv->inputChannels, conv->dims)
              : std::pair(statics.tensor(layer->input(1))->size(1), int64_t{0});
}

ChannelGrids chooseChannelGrids(const Layers& layers, Calibration& calibration, StaticValues& statics) {
  std::vector<const Layer*> readers;
  for (const Layer& layer : layers) {
    if (layer.node && layer.has(Precision::Static) && hasRule(layer.node, Rule::Weighted))
      readers.push_back(&layer);
  }
  const auto keysOf = [&](const Layer* layer) {
    return std::vector<std::pair<bool, int64_t>>{{false, layer->probes[0]},
                                                 {true, *statics.identity(layer->node->input(1))}};
  };
  ChannelGrids grids;
  for (const auto& group : groupsSharingKeys(readers, keysOf))
    chooseForGroup(group, calibration, statics, grids);
  return grids;
}

at::Tensor outputRangeOf(const Layer& layer, Calibration& calibration, StaticValues& statics) {
  const auto conv = convOf(layer.node, statics);
  const auto seen = conv ? calibration.channels(layer.probes.back(), conv->dims) : std::nullopt;
  if (!seen || seen->stats.channels() != conv->outputChannels) return {};
  const auto [low, high] = withHeadroom(seen->stats, calibration.grid(layer.probes.back()));
  return at::stack({low, high}).to(at::kFloat);
}

}  // namespace jitquant
