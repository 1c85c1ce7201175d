#include "pipeline/interface.h"

#include "analysis/state.h"
#include "ops/table.h"
#include "quant/settings.h"
#include "transforms/flatten.h"

namespace jitquant {
namespace {

// Each method holds its own copy of all the code that it calls, so a deep tree of them would be slow to load.
constexpr size_t kMaxNodesBelowChild = 5000;

bool hasPublicMethod(const Module& module) {
  return std::ranges::any_of(module.type()->methods(),
                             [](const auto* method) { return !method->name().starts_with('_'); });
}

void addChildren(const Module& parent, const std::string& parentPath, std::vector<std::string>& paths) {
  for (const auto& [name, child] : parent.named_children()) {
    const std::string path = joinPath(parentPath, name);
    const bool isContainer = !hasPublicMethod(child);
    std::vector<std::string> below;
    size_t nodes = 0;
    forEachModule(child, [&](const std::string& inner, const Module& module) {
      if (inner.empty() || !hasPublicMethod(module) || isContainer) return;
      below.push_back(joinPath(path, inner));
      for (const Method& method : methodsOf(*module.type())) nodes += inlinedSize(*method.graph);
    });
    isContainer ? addChildren(child, path, paths) : paths.push_back(path);
    if (nodes <= kMaxNodesBelowChild) paths.insert(paths.end(), below.begin(), below.end());
  }
}

// The storages of the attributes that layers' weights and biases are computed from.
std::set<const void*> weightStorage(const Layers& layers, StaticValues& statics) {
  std::vector<Value*> pending;
  for (const Layer& layer : layers) {
    if (!hasRule(layer.node, Rule::Weighted)) continue;
    std::ranges::copy_if(layer.node->inputs(), std::back_inserter(pending),
                         [&](Value* input) { return statics.isStatic(input); });
  }
  std::unordered_set<Value*> seen(pending.begin(), pending.end());
  std::set<const void*> storage;
  while (!pending.empty()) {
    Node* node = pending.back()->node();
    pending.pop_back();
    if (node->kind() == prim::GetAttr) {
      collectStorage(*statics.get(node->output()), storage);
      continue;
    }
    std::ranges::copy_if(node->inputs(), std::back_inserter(pending),
                         [&](Value* input) { return seen.insert(input).second; });
  }
  return storage;
}

// Its buffers are statistics for training or for a folded layer.
bool holdsStatistics(const Module& module) {
  return module.hasattr("running_var") || module.hasattr("fake_quant_enabled") ||
         isObserverType(*module.type());
}

bool canBeSaved(const IValue& value) {
  if (value.isTensor()) return !value.toTensor().defined() || !value.toTensor().is_mkldnn();
  return !value.isCustomClass() || value.toObjectRef().type()->hasMethod("__getstate__");
}

}  // namespace

std::vector<std::string> callableSubmodules(const Module& root, const std::vector<std::string>& keep) {
  std::vector<std::string> paths;
  if (!root.find_method("forward")) addChildren(root, "", paths);
  for (const std::string& path : keep) {
    if (!findAttribute(root, path)) {
      std::vector<std::string> known;
      forEachSlot(root, [&](const std::string& other, const Module&, const Slot&, const IValue&) {
        known.push_back(other);
      });
      fail("keep has '", path, "', which is neither a submodule nor an attribute of the model",
           suggestion(path, known));
    }
    const auto module = findSubmodule(root, path);
    if (!module) continue;
    hasPublicMethod(*module) ? paths.push_back(path) : addChildren(*module, path, paths);
  }
  std::set<std::string> seen;
  std::erase_if(paths, [&](const std::string& path) { return !seen.insert(path).second; });
  return paths;
}

std::vector<std::string> readableAttributes(const Program& program, const Layers& layers,
                                            StaticValues& statics) {
  std::set<const void*> weights = weightStorage(layers, statics);
  forEachSlot(
      program.source, [&](const std::string&, const Module& owner, const Slot& slot, const IValue& value) {
        if (!value.isTensor() || !value.toTensor().defined()) return;
        const bool isParameter = owner.type()->is_parameter(owner.type()->getAttributeSlot(slot.second));
        if ((isParameter && value.toTensor().numel() > 1) || holdsStatistics(owner))
          collectStorage(value, weights);
      });

  std::vector<std::string> paths;
  forEachSlot(program.source, [&](const std::string& path, const Module&, const Slot& slot,
                                  const IValue& value) {
    if (value.isModule() || slot.second.starts_with('_') || slot.second == "training" || !canBeSaved(value))
      return;
    if (value.isNone() && slot.second == "bias") return;
    std::set<const void*> own;
    collectStorage(value, own);
    if (std::ranges::none_of(own, [&](const void* storage) { return weights.contains(storage); }))
      paths.push_back(path);
  });
  return paths;
}

}  // namespace jitquant
