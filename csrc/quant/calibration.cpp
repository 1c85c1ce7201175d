#include "quant/calibration.h"

#include "analysis/aliasing.h"
#include "ops/activation.h"
#include "ops/conv.h"
#include "ops/table.h"

namespace jitquant {
namespace {

bool needsProbes(const Layer& layer, const Settings& settings, StaticValues& statics) {
  // Its length decides how it runs in float too, also where a recipe has put it there.
  if (settings.isTuned() && settings.mode != Mode::Dynamic && canBeProduct(layer.node, statics)) return true;
  return layer.has(Precision::Static) && !hasRule(layer.node, Rule::Scalar);
}

// Equal for a layer and for its inlined copy, unless the caller changed what it computes.
std::string fingerprint(const Layer& layer, StaticValues& statics) {
  Node* activation = fusedActivation(layer.node, statics);
  const Bounds bounds = activation ? *boundsOf(activation, statics) : Bounds();
  std::string text = c10::str(layer.report.path, " ", layer.report.op, " ", layer.node->sourceRange().start(),
                              " ", activationUses(layer.node).size(), " ", bounds.low, " ", bounds.high);
  for (const Use& use : weightUses(layer.node)) text += c10::str(" ", *statics.identity(valueOf(use)));
  return text;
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
  ProbeInserter(const Settings& settings, Module& bookkeeping, std::string name)
      : settings_(settings), bookkeeping_(bookkeeping), name_(std::move(name)), factory_(bookkeeping) {}

  // Returns the probe that watches `value` at `place`: `shared` if it is given.
  int64_t watch(Value* value, Node* place, bool changes, int64_t scheme, std::optional<int64_t> shared) {
    auto& [probe, call] = watched_[{value, scheme}];
    if (call && !changes && dominates(call, place) && shared.value_or(probe) == probe) return probe;
    probe = shared ? *shared : create(settings_.schemes[scheme]);
    Builder builder = Builder::before(place);
    call =
        builder.callMethod(builder.readPath(joinPath(name_, probeName(probe))), "forward", {value})->node();
    return probe;
  }

 private:
  int64_t create(const Scheme& scheme) {
    while (bookkeeping_.hasattr(probeName(count_))) ++count_;
    bookkeeping_.register_module(probeName(count_), scheme.observers
                                                        ? factory_.around(scheme.observers->activation)
                                                        : factory_.withHistogram());
    return count_++;
  }

  const Settings& settings_;
  Module& bookkeeping_;
  std::string name_;
  ProbeFactory factory_;
  int64_t count_ = 0;
  std::map<std::pair<Value*, int64_t>, std::pair<int64_t, Node*>> watched_;
};

}  // namespace

std::string probeName(int64_t probe) {
  return "probe_" + std::to_string(probe);
}

void insertProbes(Program& program, Layers& layers, const Settings& settings, StaticValues& statics,
                  Module& bookkeeping, const std::string& name) {
  const auto twins = findTwins(program, layers, settings, statics);
  std::unordered_map<Graph*, Aliasing> aliasing;
  for (Method& method : program.methods) aliasing.try_emplace(method.graph.get(), *method.graph);
  // First, since a probe is one more use of a value, and uses decide what fuses.
  std::vector<std::pair<Layer*, std::vector<Value*>>> watched;
  for (Layer& layer : layers) {
    if (!needsProbes(layer, settings, statics)) continue;
    auto& values = watched.emplace_back(&layer, std::vector<Value*>()).second;
    for (const Use& use : activationUses(layer.node)) values.push_back(valueOf(use));
    values.push_back(fusedOutput(layer.node, statics));
  }

  ProbeInserter inserter(settings, bookkeeping, name);
  for (const auto& [layer, values] : watched) {
    const auto twin = twins.find(layer);
    for (size_t i = 0; i < values.size(); ++i) {
      Node* place = i + 1 < values.size() ? layer->node : values[i]->node()->next();
      const bool changes = aliasing.at(place->owningGraph()).isPinned(values[i]);
      const auto shared = twin == twins.end() ? std::nullopt : std::optional(twin->second->probes[i]);
      layer->probes.push_back(inserter.watch(values[i], place, changes, layer->scheme, shared));
    }
  }
}

Calibration::Calibration(Module bookkeeping, const Layers& layers) : bookkeeping_(std::move(bookkeeping)) {
  for (const Layer& layer : layers) {
    for (int64_t probe : layer.probes) paths_.try_emplace(probe, layer.report.name);
  }
}

SeenValues Calibration::seenValues(int64_t probe) const {
  return seenValuesOf(bookkeeping_.attr(probeName(probe)).toModule());
}

std::optional<ChannelMeans> Calibration::channelMeans(int64_t probe, int64_t rank) const {
  return channelMeansOf(bookkeeping_.attr(probeName(probe)).toModule(), rank);
}

std::optional<int64_t> Calibration::outputLength(const Layer& layer) const {
  const auto output = layer.probes.empty() ? std::nullopt : channelMeans(layer.probes.back(), 3);
  return output ? std::optional(output->extent[0]) : std::nullopt;
}

double Calibration::shareLost(int64_t probe) {
  return shareLostOf(bookkeeping_.attr(probeName(probe)).toModule(), grid(probe).scale);
}

Grid Calibration::grid(int64_t probe) {
  const auto found = grids_.find(probe);
  if (found != grids_.end()) return found->second;
  return grids_[probe] =
             gridOf(bookkeeping_.attr(probeName(probe)).toModule(), "activation of " + paths_[probe]);
}

}  // namespace jitquant
