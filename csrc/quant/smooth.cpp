#include "quant/smooth.h"

#include "analysis/aliasing.h"
#include "ir/marks.h"
#include "ops/activation.h"
#include "ops/bias.h"
#include "ops/guards.h"
#include "ops/table.h"
#include "ops/traits.h"
#include "quant/channel_regions.h"
#include "quant/groups.h"
#include "transforms/fold.h"
#include "transforms/subnormals.h"

namespace jitquant {
namespace {

constexpr double kMinRows = 8;
constexpr int64_t kMaxSampledOutputs = 512;
// Noise must fall by these factors: to change anything, and to pay for a pass of its own.
constexpr double kMinGain = 1.25, kMinPaidGain = 4;
// Noise below the first of these, 23 dB under the signal, is not worth that pass. Above the second, at 20 dB,
// it is worth per-token qparams too.
constexpr double kTolerableNoise = 5e-3, kIntolerableNoise = 1e-2;

struct Smoothing {
  at::Tensor shift, factor;
  double noise = 0;  // predicted, over the signal
};

// Predicts the noise of rounding from the statistics alone, as if the channels were independent.
class NoiseModel {
 public:
  NoiseModel(ChannelStats input, const at::Tensor& weights, bool roundsInput)
      : input_(std::move(input)),
        weights_(weights.abs()),
        energies_(weights.square().sum(0).to(at::kDouble)),
        roundsInput_(roundsInput) {}

  Smoothing none() const { return rated(at::zeros_like(energies_), at::ones_like(energies_)); }

  Smoothing balanced(bool centred) const {
    const at::Tensor shift = centred ? input_.mean() : at::zeros_like(energies_);
    at::Tensor weightSizes = weights_.amax(0).to(at::kDouble);
    const at::Tensor inputSizes = at::maximum(input_.high() - shift, shift - input_.low());
    const at::Tensor products = inputSizes * weightSizes;
    // A channel that calibration saw little of may be as large as a typical one on other inputs.
    const double minProduct =
        std::max({products.median().item<double>() / 4, products.max().item<double>() * 1e-4, 1e-30});
    // One that the weights ignore may be as large as it likes.
    weightSizes = at::where(weightSizes > 0, weightSizes, minProduct / inputSizes.clamp_min(1e-12));
    const at::Tensor factor = (products.clamp_min(minProduct).sqrt() / weightSizes).clamp(1e-12, 1e12);
    return rated(shift, factor / factor.median());
  }

 private:
  Smoothing rated(const at::Tensor& shift, const at::Tensor& factor) const {
    constexpr double kWeightSteps = 64;
    const ChannelStats seen = input_.transformed(shift, factor);
    const double step =
        roundsInput_
            ? UInt8QParams::spanning(seen.low().min().item<double>(), seen.high().max().item<double>()).scale
            : 0;
    const at::Tensor weightSteps = (weights_ * factor.to(at::kFloat)).amax(1).to(at::kDouble) / kWeightSteps;
    const at::Tensor noise = step * step * (energies_ * factor.square()).sum() +
                             weightSteps.square().sum() * seen.meanSquare().sum();
    const at::Tensor signal = (energies_ * (input_.meanSquare() - input_.mean().square()).clamp_min(0)).sum();
    return {shift.to(at::kFloat), factor.to(at::kFloat),
            noise.item<double>() / 12 / std::max(signal.item<double>(), 1e-300)};
  }

  ChannelStats input_;
  at::Tensor weights_, energies_;
  bool roundsInput_;
};

// An op whose static operands scale, and perhaps shift, each channel of its output.
struct Producer {
  Node* node = nullptr;
  size_t gain = 0;
  std::optional<size_t> bias = {};
};

using Group = std::vector<Layer*>;

class Smoother {
 public:
  Smoother(Layers& layers, std::function<bool(const Layer&)> isOpen, const std::set<const Layer*>& small,
           Calibration& calibration, StaticValues& statics)
      : layers_(layersByNode(layers)),
        isOpen_(std::move(isOpen)),
        small_(small),
        calibration_(calibration),
        statics_(statics),
        folder_(statics) {
    for (Layer& layer : layers) {
      if (!hasFamily(layer.node, Family::Linear) || guardOf(layer.node, statics)) continue;
      ++weightUses_[*statics.identity(layer.node->input(1))];
      aliasing_.try_emplace(layer.node->owningGraph(), *layer.node->owningGraph());
      if (layer.format().weights == WeightFormat::Int8 || layer.has(Precision::Int4))
        linears_.push_back(&layer);
    }
  }

  // Every group is decided before any is changed, since one layer can be both a reader and a producer.
  void run() {
    const auto keysOf = [&](Layer* layer) {
      return std::vector<std::pair<const Value*, size_t>>{
          {originOf(layer->node->input(0)), 0}, {nullptr, *statics_.identity(layer->node->input(1))}};
    };
    std::vector<std::function<void()>> rewrites;
    for (const Group& group : groupsSharingKeys(linears_, keysOf)) {
      if (auto rewrite = decide(group)) rewrites.push_back(std::move(rewrite));
    }
    for (const auto& rewrite : rewrites) rewrite();
  }

 private:
  enum class Step { None, Reshape, Slice, Identity };

  Step stepOf(Node* node) const {
    if (hasFamily(node, Family::Dropout) && !guardOf(node, statics_)) return Step::Identity;
    if (hasTrait(node, Trait::Reshapes) && hasRule(node, Rule::Exact)) return Step::Reshape;
    return isAnyOf(node, {"aten::slice", "aten::narrow"}) && isTensor(node->input(0)) ? Step::Slice
                                                                                      : Step::None;
  }

  // Reshapes alone, or slices alone, that start and end with as many channels leave each in its place.
  Value* originOf(Value* value) const {
    std::set<Step> steps;
    for (Step step; (step = stepOf(value->node())) != Step::None; value = value->node()->input(0)) {
      steps.insert(step);
      if (steps.contains(Step::Reshape) && steps.contains(Step::Slice)) break;
    }
    return value;
  }

  bool changes(Value* value) const {
    const Aliasing& aliasing = aliasing_.at(value->owningGraph());
    return aliasing.isPinned(value) || aliasing.isWritten(value);
  }

  bool isReadOnlyBy(Value* value, Value* origin, const std::set<Node*>& readers) const {
    return !changes(value) && std::ranges::all_of(value->uses(), [&](const Use& use) {
      if (hasRule(use.user, Rule::Metadata) || hasRule(use.user, Rule::Like)) return true;
      if (use.offset != 0) return false;
      if (readers.contains(use.user)) return originOf(value) == origin;
      return stepOf(use.user) != Step::None && isReadOnlyBy(use.user->output(), origin, readers);
    });
  }

  bool isStaticLayer(Node* node) const {
    return layers_.contains(node) && layers_.at(node)->has(Precision::Static);
  }

  bool hasChannels(Value* operand, int64_t channels, int64_t dims) const {
    const auto tensor = statics_.tensor(operand);
    return tensor && tensor->scalar_type() == at::kFloat && tensor->dim() == dims &&
           tensor->size(0) == channels;
  }

  std::optional<Producer> producerOf(Value* value, int64_t channels) const {
    Node* node = value->node();
    if (isStaticLayer(node) && hasRule(node, Rule::Weighted)) return std::nullopt;
    if (is(node, "aten::layer_norm") && hasChannels(node->input(2), channels, 1) &&
        statics_.isStatic(node->input(3)))
      return Producer{node, 2, 3};
    if (is(node, "aten::rms_norm") && hasChannels(node->input(2), channels, 1)) return Producer{node, 2};
    if (is(node, "aten::mul") && node->inputs().size() == 2) {
      for (const size_t side : {0, 1}) {
        if (hasChannels(node->input(side), channels, 1)) return Producer{node, side};
      }
    }
    if (is(node, "aten::linear") && !guardOf(node, statics_) && hasChannels(node->input(1), channels, 2))
      return Producer{node, 1, 2};
    // A positive factor passes through a ReLU, but a shift does not.
    const bool isRelu = isAnyOf(node, {"aten::relu", "aten::relu_"}) && soleUser(node->input(0));
    auto inner = isRelu && !aliasing_.at(node->owningGraph()).isPinned(node->input(0))
                     ? producerOf(node->input(0), channels)
                     : std::nullopt;
    if (inner) inner->bias.reset();
    return inner;
  }

  // Empty unless each input of the group has a producer that nothing else depends on.
  std::vector<Producer> producersOf(const Group& group, int64_t channels) const {
    std::set<Node*> readers;
    for (const Layer* layer : group) readers.insert(layer->node);
    std::vector<Producer> producers;
    std::set<Value*> origins;
    std::map<size_t, int> scaledWeights;
    for (const Layer* layer : group) {
      Value* origin = originOf(layer->node->input(0));
      if (layer->has(Precision::Static)) return {};
      if (!origins.insert(origin).second) continue;
      const auto producer = producerOf(origin, channels);
      if (!producer || readers.contains(producer->node) || !isReadOnlyBy(origin, origin, readers)) return {};
      producers.push_back(*producer);
      if (is(producer->node, "aten::linear")) ++scaledWeights[*statics_.identity(producer->node->input(1))];
    }
    const auto isOnlyUsedSo = [&](const auto& entry) {
      return weightUses_.contains(entry.first) && weightUses_.at(entry.first) == entry.second;
    };
    return std::ranges::all_of(scaledWeights, isOnlyUsedSo) ? producers : std::vector<Producer>();
  }

  std::optional<NoiseModel> modelOf(const Group& group) const {
    std::optional<ChannelStats> input;
    std::vector<at::Tensor> weights;
    std::set<int64_t> probes;
    std::set<size_t> identities;
    bool roundsInput = false;
    for (const Layer* layer : group) {
      const auto isStatic = [&](Node* node) { return isStaticLayer(node) && hasRule(node, Rule::Weighted); };
      if (layer->has(Precision::Static) && comesFromLayer(layer->node->input(0), isStatic))
        return std::nullopt;  // it is rounded already
      roundsInput |= !layer->has(Precision::WeightOnly);
      if (identities.insert(*statics_.identity(layer->node->input(1))).second) {
        const at::Tensor weight = statics_.tensor(layer->node->input(1))->detach();
        weights.push_back(weight.slice(0, 0, weight.size(0), (weight.size(0) - 1) / kMaxSampledOutputs + 1));
        if (weight.size(1) != weights[0].size(1)) return std::nullopt;
      }
      const auto seen = layer->probes.empty() ? std::nullopt : calibration_.channels(layer->probes[0], 0);
      if (!seen && layer->has(Precision::Static)) return std::nullopt;
      if (seen && probes.insert(layer->probes[0]).second)
        input = input ? input->merged(seen->stats) : seen->stats;
    }
    if (!input || input->count() < kMinRows || input->channels() < 2) return std::nullopt;
    return NoiseModel(*input, at::cat(weights), roundsInput);
  }

  std::function<void()> decide(const Group& group) {
    const auto model = modelOf(group);
    if (!model) return {};
    const Smoothing none = model->none(), centred = model->balanced(true), scaled = model->balanced(false);
    for (Layer* layer : group) {
      if (std::min(none.noise, centred.noise) > kIntolerableNoise && layer->has(Precision::Dynamic) &&
          isOpen_(*layer))
        layer->report.precision = Precision::PerRow;
    }
    std::vector<Producer> producers = producersOf(group, none.factor.numel());
    const bool shifts =
        std::ranges::all_of(producers, [](const Producer& producer) { return producer.bias.has_value(); });
    Smoothing free = producers.empty() ? none : shifts ? centred : scaled;
    if (free.noise * kMinGain > none.noise) {
      free = none;
      producers.clear();
    }
    // A layer that has stepped down for accuracy has paid far more than one pass already.
    const bool isFastest = std::ranges::all_of(group, [&](const Layer* layer) {
      return layer->has(Precision::Dynamic) || layer->has(Precision::Static) ||
             (layer->has(Precision::WeightOnly) && small_.contains(layer));
    });
    // A product alone is quicker, as it can overwrite its operand.
    const Smoothing paid = centred.noise * kMinGain < scaled.noise ? centred : scaled;
    const bool pays = isFastest ? free.noise > kTolerableNoise && paid.noise * kMinPaidGain < free.noise
                                : paid.noise * kMinGain < free.noise;
    if (pays)
      return [=, this] {
        smoothInputs(group, paid);
        adaptLayers(group, paid);
      };
    if (producers.empty()) return {};
    return [=, this] {
      for (const Producer& producer : producers) foldInto(producer, free);
      adaptLayers(group, free);
    };
  }

  void replaceOperand(Node* node, size_t index, Value* value) {
    node->replaceInput(index, value);
    folder_.fold(value);  // or each later question about the weight would compute it again
    // The factor of a channel that the weights all but ignore can be huge.
    Builder builder = Builder::before(node);
    node->replaceInput(index, flushIfTiny(builder, node->input(index), statics_));
    folder_.fold(node->input(index));
  }

  void foldInto(const Producer& producer, const Smoothing& smoothing) {
    Node* node = producer.node;
    if (isStaticLayer(node)) layers_.at(node)->decline("it smooths the input of layers that read float");
    Builder builder = Builder::before(node);
    Value* factor = builder.constant(smoothing.factor);
    Value* gain = builder.unwrap(node->input(producer.gain));
    const bool isLinear = is(node, "aten::linear");
    if (isLinear || is(node, "aten::layer_norm")) {
      Value* bias = biasOrZeros(builder, node->input(producer.gain + 1), gain, statics_);
      replaceOperand(
          node, producer.gain + 1,
          builder.call("aten::div", {builder.call("aten::sub", {bias, smoothing.shift, 1}), factor}));
    }
    replaceOperand(
        node, producer.gain,
        builder.call("aten::div", {gain, isLinear ? builder.call("aten::unsqueeze", {factor, 1}) : factor}));
  }

  void smoothInputs(const Group& group, const Smoothing& smoothing) {
    const at::Tensor gain = smoothing.factor.reciprocal(), offset = -smoothing.shift * gain;
    std::unordered_map<Value*, Value*> smoothed;
    for (const Layer* layer : group) {
      Value* input = layer->node->input(0);
      Value*& result = smoothed[input];
      if (!result || changes(input) || !dominates(result->node(), layer->node)) {
        Builder builder = Builder::before(layer->node);
        Value* gains = gainsFor(builder, builder.constant(gain), input);
        result = markChannelScaling(offset.any().item<bool>()
                                        ? builder.call("aten::addcmul", {offset, input, gains, 1})
                                        : builder.call("aten::mul", {input, gains}));
      }
      layer->node->replaceInput(0, result);
    }
  }

  void adaptLayers(const Group& group, const Smoothing& smoothing) {
    for (Layer* layer : group) {
      Node* node = layer->node;
      Builder builder = Builder::before(node);
      Value* weight = node->input(1);
      if (smoothing.shift.any().item<bool>())
        replaceOperand(node, 2, builder.call("aten::linear", {smoothing.shift, weight, node->input(2)}));
      replaceOperand(node, 1, builder.call("aten::mul", {weight, smoothing.factor}));
      if (layer->has(Precision::Static)) layer->probes[0] = smoothedProbe(layer->probes[0], smoothing);
    }
  }

  int64_t smoothedProbe(int64_t probe, const Smoothing& smoothing) {
    constexpr double kHeadroom = 1.25;
    SeenChannels seen = *calibration_.channels(probe, 0);
    seen.stats = seen.stats.transformed(smoothing.shift, smoothing.factor);
    const UInt8QParams qparams = UInt8QParams::spanning(kHeadroom * seen.stats.low().min().item<double>(),
                                                        kHeadroom * seen.stats.high().max().item<double>());
    return calibration_.derive(probe, seen, qparams);
  }

  const std::unordered_map<Node*, Layer*> layers_;
  const std::function<bool(const Layer&)> isOpen_;
  const std::set<const Layer*>& small_;
  Calibration& calibration_;
  StaticValues& statics_;
  Folder folder_;
  std::vector<Layer*> linears_;
  std::unordered_map<size_t, int> weightUses_;
  std::unordered_map<const Graph*, Aliasing> aliasing_;
};

}  // namespace

void smoothLinearInputs(Layers& layers, const std::function<bool(const Layer&)>& isOpen,
                        const std::set<const Layer*>& small, Calibration& calibration,
                        StaticValues& statics) {
  const at::NoGradGuard noGrad;
  Smoother(layers, isOpen, small, calibration, statics).run();
}

}  // namespace jitquant
