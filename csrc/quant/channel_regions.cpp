#include "quant/channel_regions.h"

#include "analysis/aliasing.h"
#include "ops/activation.h"
#include "ops/conv.h"
#include "ops/table.h"
#include "ops/traits.h"

namespace jitquant {
namespace {

class RegionFinder {
 public:
  RegionFinder(Layers& layers, StaticValues& statics) : layers_(layersByNode(layers)), statics_(statics) {}

  std::optional<Conv> plainConv(Node* node) const {
    const auto conv = layers_.contains(node) ? convOf(node, statics_) : std::nullopt;
    return conv && !conv->transposed && !guardOf(node, statics_) ? conv : std::nullopt;
  }

  // Empty if an earlier region has the value.
  std::optional<ChannelRegion> around(Value* seed, int64_t channels, int64_t spatialDims) {
    if (!seen_.insert(seed).second) return std::nullopt;
    ChannelRegion region{channels, spatialDims, {seed}, {}, {}, {}, {}};
    const Aliasing& aliasing = aliasing_.try_emplace(seed->owningGraph(), *seed->owningGraph()).first->second;
    bool broadcasts = false, hasUnknownShape = false;
    for (size_t i = 0; i < region.values.size(); ++i) {
      Value* value = region.values[i];
      region.canBeScaled &= !aliasing.isPinned(value);
      const bool isEntry = !followProducer(value, region);
      followUses(value, isEntry, region);
      broadcasts |= !isEntry && opOf(value->node()) && opOf(value->node())->joinsTensors();
      hasUnknownShape |= isEntry && !hasShapeOf(value, region);
      // Scaling cannot bring back what an earlier layer has rounded away.
      region.canBeScaled &=
          !isEntry || !comesFromLayer(value, [&](Node* node) { return isStaticConv(node); });
    }
    region.canBeScaled &= !(broadcasts && hasUnknownShape);
    return region;
  }

 private:
  bool isStaticConv(Node* node) const {
    return hasFamily(node, Family::Conv) && layers_.contains(node) &&
           layers_.at(node)->has(Precision::Static);
  }

  void add(Value* value, ChannelRegion& region) {
    if (seen_.insert(value).second) region.values.push_back(value);
  }

  // False if the value comes from outside the region.
  bool followProducer(Value* value, ChannelRegion& region) {
    Node* node = value->node();
    if (const auto conv = plainConv(node)) {
      region.canBeScaled &= conv->dims == region.spatialDims && conv->outputChannels == region.channels;
      region.producers.push_back(node);
      return true;
    }
    const std::vector<size_t> inputs = scaledInputs(node, region.spatialDims);
    for (const size_t input : inputs) add(node->input(input), region);
    return !inputs.empty();
  }

  void followUses(Value* value, bool isEntry, ChannelRegion& region) {
    for (const Use& use : value->uses()) {
      if (hasRule(use.user, Rule::Metadata) || hasRule(use.user, Rule::Like)) continue;
      if (const auto conv = use.offset == 0 ? plainConv(use.user) : std::nullopt) {
        region.canBeScaled &= conv->dims == region.spatialDims && conv->inputChannels == region.channels;
        region.consumers.push_back(use.user);
      } else if (std::ranges::count(scaledInputs(use.user, region.spatialDims), use.offset) > 0) {
        add(use.user->output(), region);
      } else {
        if (isEntry) continue;  // it goes on reading the value as it came
        region.canBeScaled &=
            !hasFamily(use.user, Family::Clamp);  // which would no longer be part of its layer
        region.exits.push_back(use);
      }
      if (isEntry) region.entries.push_back(use);
    }
  }

  bool hasShapeOf(Value* value, const ChannelRegion& region) const {
    Node* node = value->node();
    if (hasTrait(node, Trait::Activation)) return hasShapeOf(node->input(0), region);
    const auto conv = convOf(node, statics_);
    return conv && conv->dims == region.spatialDims && conv->outputChannels == region.channels;
  }

  bool areSpatial(Value* dims, int64_t spatialDims) const {
    const auto known = statics_.ints(dims);
    return known && !known->empty() && std::ranges::all_of(*known, [&](int64_t dim) {
             return dim >= 2 || (dim < 0 && dim >= -spatialDims);
           });
  }

  static bool isGate(Value* value) {
    return isAnyOf(value->node(),
                   {"aten::sigmoid", "aten::sigmoid_", "aten::hardsigmoid", "aten::hardsigmoid_"});
  }

  // The inputs that, scaled by positive factors for each channel, scale the node's output by the same.
  std::vector<size_t> scaledInputs(Node* node, int64_t spatialDims) const {
    const Op* op = opOf(node);
    if (!op || node->outputs().size() != 1 || guardOf(node, statics_)) return {};
    if (op->schema == "aten::add.Tensor" && !statics_.isStatic(node->input(0)) &&
        !statics_.isStatic(node->input(1)))
      return {0, 1};
    if (op->schema == "aten::mul.Tensor" && isGate(node->input(0)) != isGate(node->input(1)))
      return {isGate(node->input(0)) ? 1U : 0U};
    bool passes = op->spatialDims == spatialDims || op->family == Family::Dropout ||
                  op->schema == "aten::relu" || op->schema == "aten::leaky_relu" ||
                  op->schema == "aten::contiguous";
    if (op->family == Family::Pad)
      passes = std::ssize(statics_.ints(node->input(1)).value_or(std::vector<int64_t>(8))) <= 2 * spatialDims;
    if (op->schema == "aten::slice.Tensor" || op->schema == "aten::narrow")
      passes = areSpatial(node->input(1), spatialDims);
    if (op->schema == "aten::mean.dim")
      passes = areSpatial(node->input(1), spatialDims) && statics_.number(node->input(2)) == 1;
    return passes ? std::vector<size_t>{0} : std::vector<size_t>();
  }

  const std::unordered_map<Node*, Layer*> layers_;
  StaticValues& statics_;
  std::unordered_map<const Graph*, Aliasing> aliasing_;
  std::unordered_set<Value*> seen_;
};

}  // namespace

Value* gainsFor(Builder& builder, Value* gains, Value* input) {
  // A norm has checked the width, and an activation's result keeps its one reader so as to be overwritten.
  const bool isBare = hasTrait(input->node(), Trait::Activation) || is(input->node(), "aten::layer_norm");
  return isBare ? gains : builder.call("aten::expand_as", {gains, input});
}

std::vector<ChannelRegion> findChannelRegions(Layers& layers, StaticValues& statics) {
  RegionFinder finder(layers, statics);
  std::vector<ChannelRegion> regions;
  for (const Layer& layer : layers) {
    const auto conv = finder.plainConv(layer.node);
    if (!conv) continue;
    for (const auto& [value, channels] : {std::pair{layer.node->input(0), conv->inputChannels},
                                          {layer.node->output(), conv->outputChannels}}) {
      if (auto region = finder.around(value, channels, conv->dims)) regions.push_back(std::move(*region));
    }
  }
  return regions;
}

}  // namespace jitquant
