#include "quant/calibration.h"

#include "analysis/aliasing.h"
#include "ops/activation.h"
#include "ops/conv.h"
#include "ops/table.h"
#include "quant/error_feedback.h"

namespace jitquant {
namespace {

bool needsQParams(const Layer& layer, const Settings& settings, StaticValues& statics) {
  // Its length decides how it runs in float too, also where a recipe has put it there.
  if (settings.isTuned() && settings.mode != Mode::Dynamic && canBeProduct(layer.node, statics)) return true;
  return layer.has(Precision::Static) && !hasRule(layer.node, Rule::Scalar);
}

bool needsProbes(const Layer& layer, const Settings& settings, StaticValues& statics) {
  const bool takesFloat =
      hasRule(layer.node, Rule::Weighted) && !opOf(layer.node)->isLookup() && !layer.has(Precision::Float);
  return needsQParams(layer, settings, statics) || (settings.isTuned() && takesFloat);
}

ChannelAxis channelAxisOf(Node* layer) {
  return hasRule(layer, Rule::Weighted) && !hasFamily(layer, Family::Conv) ? ChannelAxis::Last
                                                                           : ChannelAxis::Second;
}

// Equal for layers that compute the same function, their fused activation included.
std::string functionOf(const Layer& layer, StaticValues& statics) {
  Node* activation = fusedActivation(layer.node, statics);
  const Bounds bounds = activation ? *boundsOf(activation, statics) : Bounds();
  std::string text = c10::str(activationUses(layer.node).size(), " ", bounds.low, " ", bounds.high);
  for (const Use& use : weightUses(layer.node)) text += c10::str(" ", *statics.identity(valueOf(use)));
  return text;
}

// Equal for a layer and for its inlined copy, unless the caller changed what it computes.
std::string fingerprint(const Layer& layer, StaticValues& statics) {
  return c10::str(layer.report.path, " ", layer.report.op, " ", layer.node->sourceRange().start(), " ",
                  functionOf(layer, statics));
}

// For layers of the methods that forward calls, their inlined copy in forward.
std::unordered_map<const Layer*, const Layer*> findTwins(const Program& program, const Layers& layers,
                                                         const Settings& settings, StaticValues& statics) {
  std::map<std::string, std::map<std::string, std::vector<const Layer*>>> groups;
  for (const Layer& layer : layers) {
    if (!program.callers.empty() && needsProbes(layer, settings, statics))
      groups[layer.report.method][fingerprint(layer, statics)].push_back(&layer);
  }
  std::unordered_map<const Layer*, const Layer*> twins;
  for (const auto& [method, callers] : program.callers) {
    if (method == "forward" || !callers.contains("forward")) continue;
    for (const auto& [key, own] : groups[method]) {
      const auto& inlined = groups["forward"][key];
      for (size_t i = 0; inlined.size() == own.size() && i < own.size(); ++i) twins[own[i]] = inlined[i];
    }
  }
  return twins;
}

class ProbeInserter {
 public:
  ProbeInserter(const Settings& settings, const LearnedRanges& learned, Module& bookkeeping, std::string name)
      : settings_(settings),
        learned_(learned),
        bookkeeping_(bookkeeping),
        name_(std::move(name)),
        factory_(bookkeeping) {}

  // Returns the probe that watches `value` at `place`: `shared` if it is given.
  int64_t watch(Value* value, Node* place, bool changes, int64_t scheme, ChannelAxis axis,
                const int64_t* shared) {
    auto& [probe, call] = watched_[{value, scheme, settings_.isTuned() ? axis : ChannelAxis::Second}];
    if (call && !changes && dominates(call, place) && (!shared || *shared == probe)) return probe;
    probe = shared ? *shared : create(settings_.schemes[scheme], value, axis);
    Builder builder = Builder::before(place);
    call =
        builder.callMethod(builder.readPath(joinPath(name_, probeName(probe))), "forward", {value})->node();
    return probe;
  }

  // At the latest call that `watch` inserted for this input of a convolution.
  void watchCovariance(Value* value, int64_t scheme) {
    Node* call = watched_.at({value, scheme, ChannelAxis::Second}).second;
    if (withCovariance_.insert(call).second)
      Builder::after(call).callMethod(call->input(0), "add_covariance", {value});
  }

 private:
  int64_t create(const Scheme& scheme, Value* value, ChannelAxis axis) {
    while (bookkeeping_.hasattr(probeName(count_))) ++count_;
    bookkeeping_.register_module(probeName(count_), scheme.observers
                                                        ? factory_.around(scheme.observers->activation)
                                                        : factory_.withHistogram(axis, learned_.of(value)));
    return count_++;
  }

  const Settings& settings_;
  const LearnedRanges& learned_;
  Module& bookkeeping_;
  std::string name_;
  ProbeFactory factory_;
  int64_t count_ = 0;
  std::map<std::tuple<Value*, int64_t, ChannelAxis>, std::pair<int64_t, Node*>> watched_;
  std::unordered_set<Node*> withCovariance_;
};

}  // namespace

std::string probeName(int64_t probe) {
  return "probe_" + std::to_string(probe);
}

void borrowProbes(Layers& layers, const Calibration& calibration, StaticValues& statics) {
  std::map<std::string, std::vector<const Layer*>> reached;
  std::vector<Layer*> unreached;
  for (Layer& layer : layers) {
    if (layer.probes.empty() || !hasRule(layer.node, Rule::Weighted) || guardOf(layer.node, statics))
      continue;
    calibration.hasReached(layer) ? reached[functionOf(layer, statics)].push_back(&layer)
                                  : unreached.push_back(&layer);
  }
  // A layer that a method calls several times takes the ranges of those calls in turn.
  std::map<std::pair<std::string, std::string>, size_t> calls;
  for (Layer* layer : unreached) {
    const std::string function = functionOf(*layer, statics);
    std::vector<const Layer*> lenders = reached[function];
    std::erase_if(lenders, [&](const Layer* other) {
      return other->report.method == layer->report.method || other->scheme != layer->scheme ||
             other->probes.size() != layer->probes.size();
    });
    if (!lenders.empty())
      layer->probes = lenders[calls[{layer->report.method, function}]++ % lenders.size()]->probes;
  }
}

void insertProbes(Program& program, Layers& layers, const Settings& settings, bool watchesCovariances,
                  const LearnedRanges& learned, StaticValues& statics, Module& bookkeeping,
                  const std::string& name) {
  const auto twins = findTwins(program, layers, settings, statics);
  std::unordered_map<Graph*, Aliasing> aliasing;
  for (Method& method : program.methods) aliasing.try_emplace(method.graph.get(), *method.graph);
  // First, since a probe is one more use of a value, and uses decide what fuses.
  std::vector<std::pair<Layer*, std::vector<Value*>>> watched;
  for (Layer& layer : layers) {
    if (!needsProbes(layer, settings, statics)) continue;
    auto& values = watched.emplace_back(&layer, std::vector<Value*>()).second;
    for (const Use& use : activationUses(layer.node)) values.push_back(valueOf(use));
    if (needsQParams(layer, settings, statics)) values.push_back(fusedOutput(layer.node, statics));
  }

  ProbeInserter inserter(settings, learned, bookkeeping, name);
  for (const auto& [layer, values] : watched) {
    const auto twin = twins.find(layer);
    for (size_t i = 0; i < values.size(); ++i) {
      Node* place = i == 0 || i + 1 < values.size() ? layer->node : values[i]->node()->next();
      const bool changes = aliasing.at(place->owningGraph()).isPinned(values[i]);
      const bool hasTwin = twin != twins.end() && i < twin->second->probes.size();
      const int64_t* shared = hasTwin ? &twin->second->probes[i] : nullptr;
      layer->probes.push_back(
          inserter.watch(values[i], place, changes, layer->scheme, channelAxisOf(layer->node), shared));
    }
    if (watchesCovariances && takesErrorFeedback(*layer, statics))
      inserter.watchCovariance(values[0], layer->scheme);
  }
}

Calibration::Calibration(Module bookkeeping, const Layers& layers) : bookkeeping_(std::move(bookkeeping)) {
  for (const Layer& layer : layers) {
    for (int64_t probe : layer.probes) paths_.try_emplace(probe, layer.report.name);
  }
}

SeenValues Calibration::seenValues(int64_t probe) const {
  return seenValuesOf(moduleOf(probe));
}

Module Calibration::moduleOf(int64_t probe) const {
  return probe < 0 ? moduleOf(derived_[-probe - 1].from) : bookkeeping_.attr(probeName(probe)).toModule();
}

int64_t Calibration::derive(int64_t probe, SeenChannels channels, UInt8QParams qparams) {
  derived_.push_back({probe, std::move(channels)});
  qparams_[-std::ssize(derived_)] = qparams;
  return -std::ssize(derived_);
}

std::optional<SeenChannels> Calibration::channels(int64_t probe, int64_t spatialDims) const {
  const auto seen = probe < 0 ? derived_[-probe - 1].channels : seenChannelsOf(moduleOf(probe));
  return seen && std::ssize(seen->extent) == spatialDims ? seen : std::nullopt;
}

std::optional<Covariance> Calibration::covariance(int64_t probe, int64_t spatialDims) const {
  return probe >= 0 && channels(probe, spatialDims) ? seenCovarianceOf(moduleOf(probe)) : std::nullopt;
}

std::optional<int64_t> Calibration::outputLength(const Layer& layer) const {
  const auto output = layer.probes.size() < 2 ? std::nullopt : channels(layer.probes.back(), 1);
  return output ? std::optional(output->extent[0]) : std::nullopt;
}

std::optional<LearnedQParams> Calibration::learnedQParams(int64_t probe) const {
  return learnedQParamsOf(moduleOf(probe));
}

bool Calibration::hasReached(const Layer& layer) const {
  if (layer.probes.empty()) return false;
  const SeenValues seen = seenValues(layer.probes.back());
  return seen.floats || seen.otherDtype || seen.nonFinite;
}

bool Calibration::spansTooMuch(int64_t probe) {
  constexpr double kMaxShareLost = 0.5;
  return shareLostOf(moduleOf(probe), qparams(probe).scale) > kMaxShareLost;
}

UInt8QParams Calibration::qparams(int64_t probe) {
  const auto found = qparams_.find(probe);
  if (found != qparams_.end()) return found->second;
  return qparams_[probe] = chosenQParamsOf(moduleOf(probe), "activation of " + paths_[probe]);
}

}  // namespace jitquant
