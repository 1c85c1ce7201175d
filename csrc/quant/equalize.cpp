#include "quant/equalize.h"

#include "ir/marks.h"
#include "ops/activation.h"
#include "ops/conv.h"
#include "ops/guards.h"
#include "ops/table.h"
#include "quant/channel_regions.h"
#include "quant/equalization_factors.h"
#include "quant/groups.h"

namespace jitquant {
namespace {

// A result with more channels than this is a feature map, whose channels are alike.
constexpr int64_t kMaxOutputChannels = 256;

// One layer's probe of one tensor in a region.
struct Watch {
  Layer* layer;
  size_t operand;
  Bounds live;  // beyond these, the tensor's readers cannot tell values apart
};

using Regions = std::vector<const ChannelRegion*>;

class Equalizer {
 public:
  Equalizer(Layers& layers, Calibration& calibration, StaticValues& statics)
      : calibration_(calibration), statics_(statics) {
    for (Layer& layer : layers) {
      if (!layer.has(Precision::Static) || layer.probes.size() != activationUses(layer.node).size() + 1)
        continue;
      size_t operand = 0;
      for (const Use& use : activationUses(layer.node))
        watches_[valueOf(use)].push_back({&layer, operand++, {}});
      Value* output = fusedOutput(layer.node, statics);
      Node* reader = soleDataUser(output);
      watches_[output].push_back({&layer, operand, reader ? liveRangeOf(reader) : Bounds()});
    }
  }

  void run(const std::vector<ChannelRegion>& regions) {
    Regions all;
    for (const ChannelRegion& region : regions) all.push_back(&region);
    const auto keysOf = [&](const ChannelRegion* region) {
      std::vector<std::pair<size_t, bool>> keys;
      for (Node* conv : region->producers) keys.emplace_back(*statics_.identity(conv->input(1)), true);
      for (Node* conv : region->consumers) keys.emplace_back(*statics_.identity(conv->input(1)), false);
      return keys;
    };
    for (const Regions& group : groupsSharingKeys(all, keysOf)) {
      if (std::ranges::all_of(group, &ChannelRegion::canBeScaled)) equalize(group);
    }
  }

 private:
  void equalize(const Regions& group) {
    std::vector<Watch> watches;
    for (const ChannelRegion* region : group) {
      for (Value* value : region->values) {
        std::ranges::copy_if(watches_[value], std::back_inserter(watches),
                             [&](const Watch& watch) { return isScaled(watch, value, *region); });
      }
    }
    const auto balance = measure(group, watches);
    const auto factors = balance ? equalizationFactors(*balance) : std::nullopt;
    if (!factors) {
      for (const Watch& watch : watches) widenIfPooled(watch, *group[0]);
      return;
    }
    for (const Watch& watch : watches) rescaleProbe(watch, *factors, group[0]->spatialDims);
    const at::Tensor constant = factors->to(at::kFloat);
    for (const ChannelRegion* region : group) scale(*region, constant);
  }

  // A pooled tensor shows calibration one value of each channel for each input.
  void widenIfPooled(const Watch& watch, const ChannelRegion& region) {
    const auto seen = calibration_.channels(watch.layer->probes[watch.operand], region.spatialDims);
    if (seen && hasRule(watch.layer->node, Rule::Weighted) && seen->stats.count() < kMinValuesOfChannel &&
        std::ranges::max(seen->extent) == 1)
      rescaleProbe(watch, at::ones({seen->stats.channels()}, at::kDouble), region.spatialDims);
  }

  // A value that enters the region stays as it is for its maker, and for its readers outside.
  static bool isScaled(const Watch& watch, Value* value, const ChannelRegion& region) {
    const auto readsValue = [&](const Use& use) { return valueOf(use) == value; };
    const auto isThisUse = [&](const Use& use) { return readsValue(use) && use.user == watch.layer->node; };
    const bool isInput = watch.operand + 1 < watch.layer->probes.size();
    if (std::ranges::any_of(region.entries, readsValue))
      return isInput && std::ranges::any_of(region.entries, isThisUse);
    return !isInput ||
           (!hasFamily(watch.layer->node, Family::Concat) && std::ranges::none_of(region.exits, isThisUse));
  }

  // The ends of each channel that matter, with headroom: within the range that calibration chose, and the
  // live range.
  std::pair<at::Tensor, at::Tensor> rangesOf(const Watch& watch, const ChannelStats& stats, double headroom) {
    const UInt8QParams qparams = calibration_.qparams(watch.layer->probes[watch.operand]);
    const double low = std::max(headroom * qparams.low(), watch.live.low),
                 high = std::min(headroom * qparams.high(), watch.live.high);
    return {(stats.low() * headroom).clamp(low, 0), (stats.high() * headroom).clamp(0, high)};
  }

  // How much of each input channel's noise reaches the convolution's output.
  at::Tensor channelEnergies(Node* node) {
    const at::Tensor weight = *statics_.tensor(node->input(1));
    const int64_t groups = convOf(node, statics_)->groups;
    return weight.square().flatten(2).sum(2).view({groups, -1, weight.size(1)}).sum(1).flatten();
  }

  at::Tensor consumerEnergies(const Regions& group) {
    at::Tensor energies = at::zeros({group[0]->channels}, at::kDouble);
    for (const ChannelRegion* region : group) {
      for (Node* conv : region->consumers) {
        if (!convOf(conv, statics_)->isDepthwise()) energies += channelEnergies(conv);
      }
    }
    return energies;
  }

  static bool isModelOutput(const Regions& group) {
    const auto hasConsumers = [](const ChannelRegion* region) { return !region->consumers.empty(); };
    const auto isActivation = [](const Use& use) { return hasTrait(use.user, Trait::Activation); };
    return group[0]->channels <= kMaxOutputChannels && std::ranges::none_of(group, hasConsumers) &&
           std::ranges::none_of(group[0]->exits, isActivation);
  }

  // Empty if a probe lacks statistics for these channels, or all of them were zero.
  std::optional<ChannelBalance> measure(const Regions& group, const std::vector<Watch>& watches) {
    at::Tensor shares = at::zeros({group[0]->channels}, at::kDouble);
    double valuesSeen = 0;
    for (const Watch& watch : watches) {
      if (!hasRule(watch.layer->node, Rule::Weighted) && !calibration_.hasReached(*watch.layer)) continue;
      const auto seen = calibration_.channels(watch.layer->probes[watch.operand], group[0]->spatialDims);
      if (!seen || seen->stats.channels() != group[0]->channels) return std::nullopt;
      if (!hasRule(watch.layer->node, Rule::Weighted)) continue;
      valuesSeen = std::max(valuesSeen, seen->stats.count());
      const auto [low, high] = rangesOf(watch, seen->stats, 1);
      const at::Tensor sizes = at::maximum(high, -low);
      shares = at::maximum(shares, sizes / sizes.max().clamp_min(1e-30));
    }
    if (!shares.any().item<bool>()) return std::nullopt;
    return ChannelBalance{shares, consumerEnergies(group), valuesSeen, isModelOutput(group)};
  }

  void rescaleProbe(const Watch& watch, const at::Tensor& factors, int64_t spatialDims) {
    int64_t& probe = watch.layer->probes[watch.operand];
    auto seen = calibration_.channels(probe, spatialDims);
    if (!seen) return;  // it was never reached, so it will stay in float
    int64_t& derived = derived_[{probe, watch.live.low}];
    if (derived == 0) {
      const auto [low, high] = rangesOf(watch, seen->stats, kChannelHeadroom);
      const UInt8QParams qparams =
          UInt8QParams::spanning((low / factors).min().item<double>(), (high / factors).max().item<double>());
      seen->stats = seen->stats.transformed(at::zeros_like(factors), factors);
      derived = calibration_.derive(probe, *seen, qparams);
    }
    probe = derived;
  }

  void scale(const ChannelRegion& region, const at::Tensor& factors) {
    const auto shaped = [&](Builder& builder, int64_t ones) {
      std::vector<int64_t> shape(ones + 1, 1);
      shape[0] = -1;
      return builder.call("aten::reshape", {factors, shape});
    };
    for (Node* conv : region.producers) {
      Builder builder = Builder::before(conv);
      conv->replaceInput(
          1, builder.call("aten::div", {conv->input(1), shaped(builder, region.spatialDims + 1)}));
      if (!isNone(conv->input(2), statics_))
        conv->replaceInput(2, builder.call("aten::div", {builder.unwrap(conv->input(2)), factors}));
    }
    for (Node* node : region.consumers) {
      const Conv conv = *convOf(node, statics_);
      std::vector<int64_t> shape(conv.dims + 2, 1);
      shape[0] = conv.groups;
      shape[1] = -1;
      Builder builder = Builder::before(node);
      Value* columns = builder.call(
          "aten::repeat_interleave",
          {builder.call("aten::reshape", {factors, shape}), conv.outputChannels / conv.groups, 0, IValue()});
      node->replaceInput(1, builder.call("aten::mul", {node->input(1), columns}));
    }
    multiply(region.entries, [&](Builder& builder, Value* value) {
      return gainsFor(builder, builder.call("aten::reciprocal", {shaped(builder, region.spatialDims)}),
                      value);
    });
    multiply(region.exits, [&](Builder& builder, Value*) { return shaped(builder, region.spatialDims); });
  }

  // One product serves all uses of a value.
  static void multiply(const std::vector<Use>& uses,
                       const std::function<Value*(Builder&, Value*)>& factorsFor) {
    std::unordered_map<Value*, Value*> products;
    for (const Use& use : uses) {
      Value* value = valueOf(use);
      Value*& product = products[value];
      Builder builder = Builder::after(value->node());
      if (!product)
        product = markChannelScaling(builder.call("aten::mul", {value, factorsFor(builder, value)}));
      use.user->replaceInput(use.offset, product);
    }
  }

  Calibration& calibration_;
  StaticValues& statics_;
  std::unordered_map<Value*, std::vector<Watch>> watches_;
  std::map<std::pair<int64_t, double>, int64_t> derived_;
};

}  // namespace

void equalizeChannels(Layers& layers, Calibration& calibration, StaticValues& statics) {
  const at::NoGradGuard noGrad;
  Equalizer(layers, calibration, statics).run(findChannelRegions(layers, statics));
}

std::function<Value*(Builder&, Value*)> asReadersSeeIt(const Layer& layer, StaticValues& statics) {
  Node* reader =
      hasFamily(layer.node, Family::Conv) ? soleDataUser(fusedOutput(layer.node, statics)) : nullptr;
  const auto factors =
      reader && isMarkedChannelScaling(reader) ? statics.tensor(reader->input(1)) : std::nullopt;
  if (!factors) return [](Builder&, Value* output) { return output; };
  reader = soleDataUser(reader->output());
  const Bounds live = reader ? liveRangeOf(reader) : Bounds();
  return [=](Builder& builder, Value* output) {
    return builder.call("aten::clamp", {builder.call("aten::mul", {output, *factors}), live.low, live.high});
  };
}

}  // namespace jitquant
