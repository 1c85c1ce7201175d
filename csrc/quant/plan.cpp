#include "quant/plan.h"

#include "ops/activation.h"
#include "ops/conv.h"
#include "ops/gradients.h"
#include "ops/table.h"
#include "quant/equalize.h"
#include "quant/flow.h"
#include "quant/pictures.h"
#include "quant/precision.h"
#include "quant/small_linears.h"
#include "quant/smooth.h"
#include "quant/verify.h"

namespace jitquant {
namespace {

// Past this, the smallest part of a concatenation would lose three bits.
constexpr double kMaxCatRatio = 8;
// With fewer, widening the weights would be much of a layer's work.
constexpr int64_t kMinOutputsToWidenWeights = 32;

Reason checkCalibration(const Layer& layer, Calibration& calibration) {
  if (hasRule(layer.node, Rule::Scalar)) return std::nullopt;
  if (layer.probes.size() != activationUses(layer.node).size() + 1)
    return "it was not observed in calibration";
  for (int64_t probe : layer.probes) {
    const SeenValues seen = calibration.seenValues(probe);
    if (seen.otherDtype) return "it works on tensors that are not float32";
    if (seen.nonFinite && (!seen.floats || !hasRule(layer.node, Rule::Weighted)))
      return "it works on values that are not finite";
    if (!seen.floats) return "calibration never reached it";
  }
  return std::nullopt;
}

// Ops without a weight gain only by saving round trips, so they follow the tensors around them.
class WeightlessPlanner {
 public:
  WeightlessPlanner(Graph& graph, const std::unordered_map<Node*, Layer*>& layers, const Settings& settings,
                    const Choices& choices, const Backend& backend, Calibration* calibration,
                    StaticValues& statics)
      : layers_(layers),
        settings_(settings),
        choices_(choices),
        calibration_(calibration),
        statics_(statics),
        aliasing_(graph),
        flow_(layers, backend, statics, aliasing_) {}

  void visit(Block* block) {
    for (Node* node : block->nodes()) {
      for (Block* inner : node->blocks()) visit(inner);
      if (flow_.isStaticLayer(node)) {
        visitLayer(*layers_.at(node));
      } else if (node->kind() == prim::If) {
        visitBranch(node);
      } else if (const Op* op = opOf(node);
                 op && !op->isLayer() && op->rule != Rule::Metadata && op->rule != Rule::Like) {
        visitOther(node);
      }
    }
  }

 private:
  // Near: computed in float from an int8 tensor by an op that cannot blow its range up.
  enum class Source { Float, Near, Int8 };

  Source sourceOf(Value* value) {
    if (const auto found = sources_.find(value); found != sources_.end()) return found->second;
    const bool feedsWeights = std::ranges::any_of(value->uses(), [&](const Use& use) {
      return flow_.isStaticLayer(use.user) && hasRule(use.user, Rule::Weighted) && isActivationUse(use);
    });
    return feedsWeights ? Source::Near : Source::Float;
  }

  // A value that changes later may hold anything by the time it is read.
  void record(Value* value, Source source) {
    if (source != Source::Float && !aliasing_.isPinned(value)) sources_[value] = source;
  }

  void visitBranch(Node* node) {
    for (Value* output : node->outputs()) {
      Source source = Source::Int8;
      for (Block* arm : node->blocks()) {
        Value* result = arm->outputs()[output->offset()];
        if (result->node()->kind() != prim::Uninitialized) source = std::min(source, sourceOf(result));
      }
      record(output, source);
    }
  }

  void visitOther(Node* node) {
    if (node->inputs().empty() || node->outputs().empty()) return;
    Source source = flow_.passesInt8(node) ? Source::Int8 : Source::Near;
    for (size_t i = 0; i < node->inputs().size(); ++i) {
      if (isActivationUse({node, i})) source = std::min(source, sourceOf(node->input(i)));
    }
    for (Value* output : node->kind() == prim::ListUnpack ? node->outputs() : node->outputs().slice(0, 1))
      record(output, source);
  }

  void visitLayer(Layer& layer) {
    Source source = Source::Int8;
    for (const Use& use : activationUses(layer.node)) source = std::min(source, sourceOf(valueOf(use)));
    layer.readsInt8 = source != Source::Float;
    Value* output = fusedOutput(layer.node, statics_);
    if (!hasRule(layer.node, Rule::Weighted)) {
      Reason reason = check(layer, source, output);
      if (!reason && calibration_) reason = checkCalibration(layer, *calibration_);
      if (!reason && calibration_) reason = checkRanges(layer, output);
      if (reason) return layer.decline(*reason);
    }
    record(output, Source::Int8);
  }

  Reason check(const Layer& layer, Source source, Value* output) {
    Node* node = layer.node;
    const Op& op = *opOf(node);
    if (activationUses(node).empty()) return "its list of tensors is built as the model runs";
    if (isInPlace(node) && aliasing_.isPinned(node->input(0)))
      return "it changes a tensor that other code can see";
    if (op.rule == Rule::Scalar && source != Source::Int8) return "its input is not int8";
    if (op.joinsTensors()) {
      if (source == Source::Float) return "not all of its inputs come from int8 layers";
      return feedsSensitiveOp(output) ? "it feeds an op that rounding would upset, such as softmax or log"
                                      : Reason();
    }
    const bool pays = source == Source::Int8 && flow_.isWanted(output);
    const bool optional =
        settings_.isTuned() && !layer.hasLearnedQParams && !choices_.contains(layer.report.name);
    return pays || !optional ? Reason()
                             : "it does not stand between int8 layers, so int8 would cost more than it saves";
  }

  Reason checkRanges(const Layer& layer, Value* output) {
    if (!hasFamily(layer.node, Family::Concat) || flow_.isWanted(output)) return std::nullopt;
    const double whole = calibration_->qparams(layer.probes.back()).scale;
    const bool fits = std::ranges::all_of(layer.probes, [&](int64_t probe) {
      return calibration_->qparams(probe).scale * kMaxCatRatio >= whole;
    });
    return fits ? Reason() : "its inputs have very different ranges";
  }

  const std::unordered_map<Node*, Layer*>& layers_;
  const Settings& settings_;
  const Choices& choices_;
  Calibration* calibration_;
  StaticValues& statics_;
  Aliasing aliasing_;
  Flow flow_;
  std::unordered_map<Value*, Source> sources_;
};

bool readsRawSignal(const Layer& layer, StaticValues& statics) {
  constexpr int64_t kMaxSignalChannels = 2;
  const auto conv = convOf(layer.node, statics);
  return conv && conv->inputChannels <= kMaxSignalChannels;
}

void planStatic(Layer& layer, bool isOpen, const Backend& backend, Calibration& calibration,
                StaticValues& statics) {
  if (const Reason reason = checkCalibration(layer, calibration)) return layer.decline(*reason);
  if (!isOpen || layer.hasLearnedQParams) return;
  const Choice fastest = backend.fastest(layer, statics);  // now that its length is known
  if (fastest.precision == Precision::Float) return layer.decline(fastest.reason);
  layer.report.precision = fastest.precision;
  const bool inputIsWide = calibration.spansTooMuch(layer.probes.front());
  const bool isShort = layer.outputLength && *layer.outputLength < kMinOutputsToWidenWeights;
  const bool outputIsWide = calibration.spansTooMuch(layer.probes.back());
  const bool canRunPerRow = backend.capabilities().dynamicPrecision == Precision::PerRow &&
                            !backend.lacksKernel(layer.node, formatOf(Precision::PerRow));
  // An STFT stays in float, as rounded weights would leak its peaks into its valleys. For other tensors with
  // a wide range, qparams for each window are enough.
  if ((outputIsWide && (!canRunPerRow || isShort || readsRawSignal(layer, statics))) ||
      (inputIsWide && isShort))
    return layer.decline("its values span too wide a range: 8 bits would round most of them to zero");
  if (inputIsWide || outputIsWide)
    layer.report.precision = canRunPerRow ? Precision::PerRow : Precision::WeightOnly;
}

std::optional<int64_t> windowsOf(const Layer& layer, const Backend& backend, const Calibration& calibration,
                                 StaticValues& statics) {
  if (canBeProduct(layer.node, statics)) return calibration.outputLength(layer);
  const auto conv = backend.capabilities().perWindowConvolutions && layer.probes.size() == 2
                        ? convOf(layer.node, statics)
                        : std::nullopt;
  const auto output = conv ? calibration.channels(layer.probes.back(), conv->dims) : std::nullopt;
  return output ? std::optional(c10::multiply_integers(output->extent)) : std::nullopt;
}

// A head that shares its weight with a table keeps 8 bits, which are then stored once for both.
void narrowLinearWeights(Layers& layers, const Choices& choices, StaticValues& statics) {
  const auto storageOf = [&](const Layer& layer) {
    return statics.tensor(valueOf(weightUses(layer.node)[0]))->const_data_ptr();
  };
  std::set<const void*> tables;
  for (const Layer& layer : layers) {
    if (layer.format().isTable()) tables.insert(storageOf(layer));
  }
  for (Layer& layer : layers) {
    const bool isInt8 = layer.has(Precision::Static) || layer.has(Precision::PerRow);
    if (isInt8 && hasFamily(layer.node, Family::Linear) && !choices.contains(layer.report.name) &&
        !tables.contains(storageOf(layer)))
      layer.report.precision = Precision::Int4;
  }
}

using LayerTest = std::function<bool(const Layer&)>;

// A static kernel rounds its result to 8 bits, and one that widens its weights does not.
void keepPrecisionOfPictures(const Program& program, Layers& layers, const LayerTest& isOpen,
                             StaticValues& statics) {
  std::unordered_set<Node*> convs;
  for (const Method& method : program.methods) convs.merge(lastConvsOfPictures(*method.graph, statics));
  for (Layer& layer : layers) {
    if (layer.has(Precision::Static) && isOpen(layer) && !layer.hasLearnedQParams &&
        convs.contains(layer.node))
      layer.report.precision = Precision::WeightOnly;
  }
}

void multiplyInFloat(const std::set<const Layer*>& tooSmall, Precision precision, Layers& layers,
                     const LayerTest& isOpen) {
  for (Layer& layer : layers) {
    if (layer.has(precision) && isOpen(layer) && tooSmall.contains(&layer))
      layer.report.precision = Precision::WeightOnly;
  }
}

std::unordered_set<Node*> differentiatedNodes(const Program& program) {
  std::unordered_set<Node*> nodes;
  for (const Method& method : program.methods)
    nodes.merge(differentiatedNodes(*method.graph, Aliasing(*method.graph)));
  return nodes;
}

// These layers have no ranges to use. They still get 8-bit weights if a float copy would stay in the file for
// their sake alone, or if `inAnyUncalledMethod` and calibration reached nothing of their method.
void storeWeightsOnly(const std::vector<Layer*>& withoutRanges, const Layers& layers,
                      const std::set<std::string>& calledMethods, bool inAnyUncalledMethod,
                      StaticValues& statics) {
  std::map<size_t, std::set<std::string>> quantizingMethods;
  std::set<size_t> stayingFloat;  // the file holds these in float anyway
  for (const Layer& layer : layers) {
    if (!hasFamily(layer.node, Family::Conv) && !hasFamily(layer.node, Family::Linear)) continue;
    const auto weight = statics.identity(layer.node->input(1));
    if (weight && !layer.has(Precision::Float)) {
      quantizingMethods[*weight].insert(layer.report.method);
    } else if (weight && calledMethods.contains(layer.report.method)) {
      stayingFloat.insert(*weight);
    }
  }
  for (Layer* layer : withoutRanges) {
    if (stayingFloat.contains(*statics.identity(layer->node->input(1)))) continue;
    const std::string& method = layer->report.method;
    const std::set<std::string>& methods = quantizingMethods[*statics.identity(layer->node->input(1))];
    const bool isShared = methods.size() > methods.count(method);
    if (!isShared && !(inAnyUncalledMethod && !calledMethods.contains(method))) continue;
    layer->report.precision = Precision::WeightOnly;
    layer->report.reason.clear();
  }
}

}  // namespace

void plan(Program& program, Layers& layers, const Settings& settings, const Choices& choices,
          const Backend& backend, Calibration* calibration, StaticValues& statics) {
  std::set<std::string> calledMethods;
  if (calibration) {
    for (const Layer& layer : layers) {
      if (calibration->hasReached(layer)) calledMethods.insert(layer.report.method);
    }
    // Only `quantize` can warn that a method is unchecked, so elsewhere it gets a form that needs no ranges.
    if (settings.isTuned()) borrowProbes(layers, *calibration, statics);
  }
  const std::unordered_set<Node*> differentiated = differentiatedNodes(program);
  const auto isOpen = [&](const Layer& layer) {
    return settings.mode == Mode::Auto && !choices.contains(layer.report.name);
  };
  std::vector<Layer*> withoutRanges;
  for (Layer& layer : layers) {
    if (differentiated.contains(layer.node)) {
      layer.decline("the model takes gradients through it, and int8 kernels have no derivative");
      continue;
    }
    const auto choice = choices.find(layer.report.name);
    choosePrecision(layer, settings, choice == choices.end() ? nullptr : &choice->second, backend, statics);
    if (!calibration) continue;
    if (settings.isTuned()) layer.outputLength = windowsOf(layer, backend, *calibration, statics);
    // One range for a whole tensor cannot be chosen if a row has NaN.
    const bool seesNaN = !layer.probes.empty() && calibration->seenValues(layer.probes[0]).nonFinite;
    if (seesNaN && settings.isTuned() && choice == choices.end() && layer.has(Precision::Dynamic)) {
      const Choice safer{opOf(layer.node)->isRecurrent() ? Precision::WeightOnly : Precision::PerRow};
      choosePrecision(layer, settings, &safer, backend, statics);
    }
    if (!layer.has(Precision::Static) || !hasRule(layer.node, Rule::Weighted)) continue;
    planStatic(layer, isOpen(layer), backend, *calibration, statics);
    if (layer.has(Precision::Float)) withoutRanges.push_back(&layer);
  }
  storeWeightsOnly(withoutRanges, layers, calledMethods, settings.isTuned(), statics);
  if (backend.capabilities().linearBits == 4) narrowLinearWeights(layers, choices, statics);

  if (calibration && settings.isTuned()) {
    const bool hasPerTensorOutputs = !backend.capabilities().perChannelActivations;
    if (hasPerTensorOutputs) keepPrecisionOfPictures(program, layers, isOpen, statics);
    const auto tooSmallFor = [&](Precision precision) {
      return linearsTooSmallFor(precision, layers, backend, *calibration, statics);
    };
    const std::set<const Layer*> small = tooSmallFor(Precision::PerRow);
    multiplyInFloat(tooSmallFor(Precision::Dynamic), Precision::Dynamic, layers, isOpen);
    if (std::ranges::none_of(layers, &Layer::hasLearnedQParams)) {
      smoothLinearInputs(layers, isOpen, small, *calibration, statics);
      if (hasPerTensorOutputs) equalizeChannels(layers, *calibration, statics);
    }
    multiplyInFloat(small, Precision::PerRow, layers, isOpen);  // smoothing makes a noisy layer per_row
  }

  const auto index = layersByNode(layers);
  for (Method& method : program.methods) {
    WeightlessPlanner(*method.graph, index, settings, choices, backend, calibration, statics)
        .visit(method.graph->block());
  }
  verifyPlan(layers, statics);
}

}  // namespace jitquant
