// The on-device pipeline: the same plan and lowering, with qparams and packing left to the device.
#include "ondevice/prepare.h"

#include "analysis/state.h"
#include "backend/torch/torch_backend.h"
#include "ir/assemble.h"
#include "ir/copy.h"
#include "ir/marks.h"
#include "ondevice/hoist.h"
#include "ondevice/protocol.h"
#include "ondevice/weights.h"
#include "ops/table.h"
#include "pipeline/report.h"
#include "pipeline/stages.h"
#include "quant/plan.h"
#include "quant/qparam_sources.h"
#include "transforms/branches.h"
#include "transforms/flatten.h"
#include "transforms/subnormals.h"

namespace jitquant {
namespace {

constexpr int64_t kFormatVersion = 1;

using Storage = std::set<const void*>;

// The float weight for as long as its layer has not been seen; else no rows of it.
constexpr const char* kSpareWeight = R"(
def f(weight: Tensor, seen: bool) -> Tensor:
    return weight.narrow(0, 0, (1 - int(seen)) * weight.size(0)).clone()
)";

struct Prepared {
  Protocol protocol;
  std::shared_ptr<Graph> quantize;
  Storage packed, stillRead;
};

class DevicePreparer {
 public:
  DevicePreparer(const Module& module, const std::vector<std::string>& methods, Settings settings,
                 const Backend& backend, Warnings& warnings)
      : root_(cloneModule(module)),
        methods_(methods),
        settings_(std::move(settings)),
        backend_(backend),
        warnings_(warnings) {}

  Module run() {
    turnConstantsIntoAttributes(root_, methods_);
    Program whole(root_);
    Warnings ignored;
    flatten(whole, ignored);
    // Every method is flattened before the first is changed, as one may call another.
    std::vector<Program> programs;
    for (const std::string& name : methods_) programs.push_back(takeInMethod(name, whole.state));
    Storage needed;
    for (const Method& method : whole.methods) {
      const bool isHelper = isPrivateName(method.name) && whole.callers.contains(method.name);
      if (!isHelper && std::ranges::count(methods_, method.name) == 0)
        needed.merge(storageReadBy(*method.graph, root_));
      if (method.kind != Method::Kind::Plain)
        warnings_.push_back("hook '" + method.name +
                            "' runs only when the module itself is called, not in the added methods");
    }

    attachBookkeeping();
    std::vector<Prepared> prepared;
    for (Program& program : programs) prepared.push_back(prepareMethod(program));
    for (Prepared& method : prepared) needed.merge(method.stillRead);
    for (Prepared& method : prepared) {
      method.protocol.addQuantize(method.quantize,
                                  [&](Builder& builder) { freeWeights(builder, method, prepared, needed); });
      method.protocol.redirectOriginal();
    }
    warnIfNothingQuantized(layers_, warnings_);
    storeReport(root_, layers_);
    if (const auto mark = backend_.requirement(Program(root_))) {
      // An earlier call may have prepared other methods, whose ops need an older runtime.
      root_.find_method(mark->name) ? void(overwriteMethod(*root_.type(), mark->name, *mark->graph))
                                    : addMethod(root_, *mark);
    }
    return root_;
  }

 private:
  Program takeInMethod(const std::string& name, const std::set<Slot>& state) {
    Program program(root_, {Program(root_).method(name)});
    markChangeable(program, state);
    takeIn(program, backend_, warnings_);
    return program;
  }

  void attachBookkeeping() {
    while (root_.hasattr(name_)) name_ += "_";
    bookkeeping_ = newModule(root_, "OnDevice");
    bookkeeping_.register_attribute("version", c10::IntType::get(), kFormatVersion);
    root_.register_module(name_, bookkeeping_);
  }

  Prepared prepareMethod(Program& program) {
    Method& method = program.methods[0];
    Prepared result{
        Protocol(root_, bookkeeping_, name_, Program(root_).method(method.name)), nullptr, {}, {}};
    StaticValues statics(program);
    Layers layers = findLayers(program, statics);
    assignSchemes(layers, settings_);
    if (const FlushedWeights found = flushTinyWeights(program, statics); found.slowTheModel())
      warnings_.push_back(found.describe());
    plan(program, layers, settings_, {}, backend_, nullptr, statics);
    warnOfSaturation(layers, settings_, backend_, warnings_);

    insertProbes(program, layers, settings_, /*watchesCovariances=*/false, {}, statics, bookkeeping_, name_);
    result.protocol.addObserve(method.graph->copy());
    result.protocol.addReset(layers);
    removeProbeCalls(*method.graph);
    const Layers alwaysReached = addFloatFallbacks(layers, statics);
    flushBiases(layers, statics);
    DeviceSource source(settings_, bookkeeping_, name_);
    backend_.lower({program, layers, settings_, source, statics, Lowering::Plain});
    finishLowering(program, layers);

    result.quantize = result.protocol.buildQuantize(
        alwaysReached, [&](Builder& once) { hoistDeferred(program, once, bookkeeping_, name_); });
    removeDeadCode(*method.graph);
    result.packed = weightsReadBy(*result.quantize);
    result.stillRead = storageReadBy(*method.graph, root_);
    result.protocol.addQuantized(method.graph);
    layers_.insert(layers_.end(), layers.begin(), layers.end());
    return result;
  }

  // Training on the device may yet make them subnormal. Rounding takes care of the weights.
  static void flushBiases(const Layers& layers, StaticValues& statics) {
    for (const Layer& layer : layers) {
      const bool hasBias = hasFamily(layer.node, Family::Linear) || hasFamily(layer.node, Family::Conv);
      if (!hasBias || layer.has(Precision::Float) || !statics.tensor(layer.node->input(2))) continue;
      Builder builder = Builder::before(layer.node);
      layer.node->replaceInput(2, insertFlush(builder, layer.node->input(2)));
    }
  }

  void removeProbeCalls(Graph& graph) const {
    for (Node* node : allNodes(graph)) {
      Node* probe = node->kind() == prim::CallMethod ? node->input(0)->node() : nullptr;
      Node* bookkeeping = probe && probe->kind() == prim::GetAttr ? probe->input()->node() : nullptr;
      if (bookkeeping && bookkeeping->kind() == prim::GetAttr && bookkeeping->s(attr::name) == name_)
        node->destroy();
    }
    removeDeadCode(graph);
  }

  // A layer that the device's data never reach in float32 must stay in float. Returns the other static ones.
  Layers addFloatFallbacks(Layers& layers, StaticValues& statics) const {
    Layers alwaysReached;
    for (Layer& layer : layers) {
      if (layer.probes.empty()) continue;
      const bool isFloat32 = layer.readsInt8 || hasRule(layer.node, Rule::Weighted);
      if (isFloat32 && !layer.node->owningBlock()->owningNode()) {
        alwaysReached.push_back(layer);
        continue;
      }
      Builder builder = Builder::before(layer.node);
      Value* seen =
          markDeferred(builder.readPath(c10::str(name_, ".", probeName(layer.probes.back()), ".saw_floats")));
      for (const Use& use : weightUses(branchOn(seen, layer, statics))) {
        use.user->replaceInput(use.offset,
                               Builder::before(use.user).script(kSpareWeight, {valueOf(use), seen}));
      }
    }
    return alwaysReached;
  }

  Storage weightsReadBy(Graph& graph) const {
    Storage storage = storageReadBy(graph, root_), own;
    forEachSlot(bookkeeping_, [&](const std::string&, const Module&, const Slot&, const IValue& value) {
      collectStorage(value, own);
    });
    std::erase_if(storage, [&](const void* item) { return own.contains(item); });
    return storage;
  }

  // A weight goes once every method that packs it is quantized.
  void freeWeights(Builder& builder, const Prepared& method, const std::vector<Prepared>& all,
                   const Storage& needed) const {
    std::map<std::vector<size_t>, Storage> byUsers;
    for (const void* storage : method.packed) {
      std::vector<size_t> users;
      for (size_t i = 0; i < all.size(); ++i) {
        if (all[i].packed.contains(storage)) users.push_back(i);
      }
      if (!needed.contains(storage)) byUsers[users].insert(storage);
    }
    for (const auto& group : byUsers) {
      Value* done = builder.constant(true);
      for (size_t user : group.first)
        done = builder.call("aten::__and__", {done, all[user].protocol.isQuantized(builder)},
                            c10::BoolType::get());
      builder.when(done, [&](Builder& arm) { insertFree(arm, root_, group.second); });
    }
  }

  Module root_, bookkeeping_;
  std::string name_ = "_jitquant_device";
  const std::vector<std::string>& methods_;
  Settings settings_;
  const Backend& backend_;
  Warnings& warnings_;
  Layers layers_;
};

}  // namespace

Module prepareOnDevice(const Module& module, const QConfigs& qconfigs,
                       const std::vector<std::string>& methods, QuantType type, Warnings& warnings) {
  return prepareOnDevice(module, qconfigs, methods, type, TorchBackend::current(), warnings);
}

Module prepareOnDevice(const Module& module, const QConfigs& qconfigs,
                       const std::vector<std::string>& methods, QuantType type, const Backend& backend,
                       Warnings& warnings) {
  for (const std::string& method : methods) {
    requireMethod(module, method);
    if (module.find_method("quantized_" + method))
      fail("method '", method, "' is already prepared for the device");
    if (std::ranges::count(methods, method) > 1) fail("method '", method, "' is named twice");
  }
  return DevicePreparer(module, methods, settingsFor(module, qconfigs, type), backend, warnings).run();
}

}  // namespace jitquant
