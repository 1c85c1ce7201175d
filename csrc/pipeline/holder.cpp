#include "pipeline/holder.h"

#include "ir/assemble.h"
#include "ir/builder.h"
#include "ir/copy.h"
#include "ir/flatten.h"
#include "ops/table.h"

namespace jitquant {
namespace {

constexpr int64_t kFormatVersion = 1;

template <typename T>
void store(Module& holder, const std::string& name, T value) {
  holder.register_attribute(name, c10::getTypePtr<T>(), std::move(value));
}

template <typename T>
T load(const Module& holder, const std::string& name) {
  return holder.attr(name).to<T>();
}

using Strings = std::vector<std::string>;
using Ints = std::vector<int64_t>;

void storeState(Module& holder, const Program& program) {
  Strings paths;
  ValueCopier copier;
  forEachSlot(program.source,
              [&](const std::string& path, const Module& owner, const Slot& slot, const IValue& value) {
                if (!program.state.contains(slot) || value.isModule()) return;
                holder.register_attribute(c10::str("state_", paths.size()),
                                          owner.type()->getAttribute(slot.second), copier.copy(value));
                paths.push_back(path);
              });
  store(holder, "state_paths", paths);
}

bool isInHolder(Value* value) {
  Node* node = value->node();
  return node->kind() == prim::GetAttr && (node->s(attr::name) == kHolder || isInHolder(node->input()));
}

const Symbol& layerTag() {
  static const Symbol tag = Symbol::attr("layer");
  return tag;
}

}  // namespace

Module attachHolder(Module& prepared, const Program& program, const Settings& settings) {
  Module holder = newModule(prepared, "Calibration");
  store(holder, "version", kFormatVersion);
  store(holder, "mode", static_cast<int64_t>(settings.mode));
  store(holder, "tuned", settings.isTuned());
  for (size_t i = 0; !settings.isTuned() && i < settings.schemes.size(); ++i) {
    holder.register_module(c10::str("activation_", i), settings.schemes[i].observers->activation.deepcopy());
    holder.register_module(c10::str("weight_", i), settings.schemes[i].observers->weight.deepcopy());
  }
  storeState(holder, program);
  Strings helpers;
  std::ranges::copy_if(std::views::keys(program.callers), std::back_inserter(helpers), isPrivateName);
  store(holder, "private_helpers", helpers);
  holder.define("def mark(self, output: Tensor, layer: int) -> None:\n    pass\n");
  store(holder, "was_called", false);
  holder.define("def note_call(self) -> None:\n    self.was_called = True\n");
  prepared.register_module(kHolder, holder);
  for (const Method& method : program.methods) {
    if (method.name.starts_with("__")) continue;
    Builder builder = Builder::after(method.graph->param_node());
    builder.callMethod(builder.readPath(kHolder), "note_call", {});
  }
  return holder;
}

void markLayers(Module& holder, const Layers& layers) {
  std::vector<Strings> texts;
  std::vector<Ints> numbers;
  for (const Layer& layer : layers) {
    Builder builder = Builder::after(layer.node);
    builder.callMethod(builder.readPath(kHolder), "mark", {layer.node->output(0), std::ssize(texts)});
    texts.push_back({layer.report.name, layer.report.path, layer.report.op});
    numbers.push_back({layer.report.weightBytes, layer.scheme});
    numbers.back().insert(numbers.back().end(), layer.probes.begin(), layer.probes.end());
  }
  store(holder, "layer_texts", texts);
  store(holder, "layer_numbers", numbers);
}

Module holderOf(const Module& prepared) {
  const Module holder = prepared.attr(kHolder).toModule();
  if (const auto version = load<int64_t>(holder, "version"); version > kFormatVersion) {
    fail("the module was prepared in format version ", version,
         " by a newer jitquant; this one reads up to version ", kFormatVersion);
  }
  return holder;
}

Settings settingsIn(const Module& holder) {
  const auto mode = static_cast<Mode>(load<int64_t>(holder, "mode"));
  if (load<bool>(holder, "tuned")) return tunedSettings(mode);
  Settings settings{mode, {}, {}};
  for (size_t i = 0; holder.hasattr(c10::str("weight_", i)); ++i) {
    settings.schemes.push_back(schemeOf(
        {holder.attr(c10::str("activation_", i)).toModule(), holder.attr(c10::str("weight_", i)).toModule()},
        ""));
  }
  return settings;
}

std::map<Slot, IValue> initialStateOf(const Module& prepared) {
  const Module holder = holderOf(prepared);
  const auto paths = load<Strings>(holder, "state_paths");
  std::map<Slot, IValue> state;
  for (size_t i = 0; i < paths.size(); ++i) {
    if (const auto found = findAttribute(prepared, paths[i]))
      state[{found->first._ivalue().get(), found->second}] = holder.attr(c10::str("state_", i));
  }
  return state;
}

bool wasCalled(const Module& holder) {
  return load<bool>(holder, "was_called");
}

Strings privateHelpersOf(const Module& holder) {
  return load<Strings>(holder, "private_helpers");
}

Layers recoverLayers(Program& program, const Module& holder) {
  for (Method& method : program.methods) {
    const auto nodes = allNodes(*method.graph);
    for (Node* node : nodes | std::views::reverse) {
      if (node->kind() != prim::CallMethod || !isInHolder(node->input(0))) continue;
      if (node->s(attr::name) == "mark")
        node->input(1)->node()->i_(layerTag(), *torch::jit::constant_as<int64_t>(node->input(2)));
      node->output()->replaceAllUsesWith(Builder::before(node).constant(IValue()));
      node->destroy();
    }
    removeDeadCode(*method.graph);
  }
  simplify(program);

  const auto texts = load<std::vector<Strings>>(holder, "layer_texts");
  const auto numbers = load<std::vector<Ints>>(holder, "layer_numbers");
  std::map<int64_t, Layer> layers;
  for (const Method& method : program.methods) {
    for (Node* node : allNodes(*method.graph)) {
      if (!node->hasAttribute(layerTag())) continue;
      const int64_t i = node->i(layerTag());
      node->removeAttribute(layerTag());
      if (!opOf(node) || opOf(node)->kernel.empty()) continue;
      node->setScope(scopeFor(texts.at(i)[1]));
      const LayerReport report{texts[i][0],      texts[i][1], method.name, texts[i][2],
                               Precision::Float, "",          "",          numbers[i][0]};
      layers[i] = {node, report, numbers[i][1], {numbers[i].begin() + 2, numbers[i].end()}};
    }
  }
  const auto ordered = std::views::values(layers);
  return {ordered.begin(), ordered.end()};
}

}  // namespace jitquant
