#include "pipeline/prepared_format.h"

#include "ir/assemble.h"
#include "ir/builder.h"
#include "ir/copy.h"
#include "layers/origins.h"
#include "ops/table.h"
#include "pipeline/pipeline.h"
#include "quant/calibration.h"
#include "transforms/flatten.h"
#include "transforms/speed/attention_pattern.h"

namespace jitquant {
namespace {

constexpr int64_t kPreparedVersion = 1;

template <typename T>
void store(Module& bookkeeping, const std::string& name, T value) {
  bookkeeping.register_attribute(name, c10::getTypePtr<T>(), std::move(value));
}

template <typename T>
T load(const Module& bookkeeping, const std::string& name) {
  return bookkeeping.attr(name).to<T>();
}

using Strings = std::vector<std::string>;
using Ints = std::vector<int64_t>;

void storeState(Module& bookkeeping, const Program& program) {
  Strings paths;
  ValueCopier copier;
  forEachSlot(program.source,
              [&](const std::string& path, const Module& owner, const Slot& slot, const IValue& value) {
                if (!program.state.contains(slot) || value.isModule()) return;
                bookkeeping.register_attribute(c10::str("state_", paths.size()),
                                               owner.type()->getAttribute(slot.second), copier.copy(value));
                paths.push_back(path);
              });
  store(bookkeeping, "state_paths", paths);
}

bool isInBookkeeping(Value* value) {
  Node* node = value->node();
  return node->kind() == prim::GetAttr &&
         (node->s(attr::name) == kBookkeeping || isInBookkeeping(node->input()));
}

}  // namespace

Module attachBookkeeping(Module& prepared, const Program& program, const Settings& settings,
                         const Interface& interface) {
  Module bookkeeping = newModule(prepared, "Calibration");
  store(bookkeeping, "version", kPreparedVersion);
  store(bookkeeping, "mode", static_cast<int64_t>(settings.mode));
  store(bookkeeping, "tuned", settings.isTuned());
  for (size_t i = 0; !settings.isTuned() && i < settings.schemes.size(); ++i) {
    bookkeeping.register_module(c10::str("activation_", i),
                                settings.schemes[i].observers->activation.deepcopy());
    bookkeeping.register_module(c10::str("weight_", i), settings.schemes[i].observers->weight.deepcopy());
  }
  storeState(bookkeeping, program);
  store(bookkeeping, "callable", interface.callable);
  store(bookkeeping, "readable", interface.readable);
  store(bookkeeping, "settable", interface.settable);
  Strings helpers;
  std::ranges::copy_if(std::views::keys(program.callers), std::back_inserter(helpers), isPrivateName);
  store(bookkeeping, "private_helpers", helpers);
  bookkeeping.define("def mark(self, output: Tensor, layer: int) -> None:\n    pass\n");
  store(bookkeeping, "was_called", false);
  bookkeeping.define("def note_call(self) -> None:\n    self.was_called = True\n");
  prepared.register_module(kBookkeeping, bookkeeping);
  for (const std::string& path : interface.callable) {
    Module owner = *findSubmodule(prepared, path);
    if (!owner.hasattr(kBookkeeping)) owner.register_module(kBookkeeping, bookkeeping);
  }
  for (const Method& method : program.methods) {
    if (method.name.starts_with("__")) continue;
    Builder builder = Builder::after(method.graph->param_node());
    builder.callMethod(builder.readPath(kBookkeeping), "note_call", {});
  }
  return bookkeeping;
}

void markLayers(Module& bookkeeping, const Layers& layers) {
  std::vector<Strings> texts;
  std::vector<Ints> numbers;
  for (const Layer& layer : layers) {
    Builder builder = Builder::after(layer.node);
    builder.callMethod(builder.readPath(kBookkeeping), "mark", {layer.node->output(0), std::ssize(texts)});
    texts.push_back({layer.report.name, layer.report.path, layer.report.op});
    numbers.push_back({layer.report.weightBytes, layer.scheme});
    numbers.back().insert(numbers.back().end(), layer.probes.begin(), layer.probes.end());
  }
  store(bookkeeping, "layer_texts", texts);
  store(bookkeeping, "layer_numbers", numbers);
  Ints learned;
  for (const Layer& layer : layers) learned.push_back(layer.hasLearnedQParams);
  store(bookkeeping, "layers_learned", learned);
}

void watchAttention(Program& program, Module& bookkeeping) {
  std::vector<std::pair<Node*, Value*>> found;
  for (const Method& method : program.methods) {
    for (Node* node : allNodes(*method.graph)) {
      if (is(node, "aten::scaled_dot_product_attention")) found.emplace_back(node, node->input(2));
      if (is(node, "aten::softmax")) found.emplace_back(node, node->output());
    }
  }
  store(bookkeeping, "attention_lengths", Ints(found.size()));
  if (found.empty()) return;
  bookkeeping.define(R"(
def note_attention(self, result: Tensor, keys: Tensor, index: int, key_dim: int) -> None:
    if result.dim() > 1 and keys.dim() > 1 and result.numel() > 0:
        self.attention_lengths[index] = max(self.attention_lengths[index], min(result.size(-2), keys.size(key_dim)))
)");
  for (int64_t index = 0; const auto& [node, keys] : found) {
    Builder builder = Builder::after(node);
    builder.callMethod(builder.readPath(kBookkeeping), "note_attention",
                       {node->output(), keys, index++, keys == node->output() ? -1 : -2});
  }
}

Module bookkeepingOf(const Module& prepared) {
  const Module bookkeeping = prepared.attr(kBookkeeping).toModule();
  if (const auto version = load<int64_t>(bookkeeping, "version"); version > kPreparedVersion) {
    fail("the module was prepared in format version ", version,
         " by a newer jitquant; this one reads up to version ", kPreparedVersion);
  }
  return bookkeeping;
}

void storeFoldedLayers(Module& bookkeeping, const std::vector<LayerReport>& folded) {
  std::vector<Strings> texts;
  for (const LayerReport& layer : folded) texts.push_back({layer.name, layer.path, layer.method, layer.op});
  store(bookkeeping, "folded_layers", texts);
}

std::vector<LayerReport> foldedLayers(const Module& prepared) {
  const Module bookkeeping = bookkeepingOf(prepared);
  std::vector<LayerReport> folded;
  if (!bookkeeping.hasattr("folded_layers")) return folded;  // optional in the format
  for (const Strings& texts : load<std::vector<Strings>>(bookkeeping, "folded_layers"))
    folded.push_back({texts.at(0), texts.at(1), texts.at(2), texts.at(3), Precision::Float, "", "", 0});
  return folded;
}

Interface interfaceIn(const Module& bookkeeping) {
  if (!bookkeeping.hasattr("callable")) return {};  // optional in the format
  return {load<Strings>(bookkeeping, "callable"), load<Strings>(bookkeeping, "readable"),
          load<Strings>(bookkeeping, "settable")};
}

Settings settingsIn(const Module& bookkeeping) {
  const auto mode = static_cast<Mode>(load<int64_t>(bookkeeping, "mode"));
  if (load<bool>(bookkeeping, "tuned")) return tunedSettings(mode);
  Settings settings{mode, {}, {}};
  for (size_t i = 0; bookkeeping.hasattr(c10::str("weight_", i)); ++i) {
    settings.schemes.push_back(schemeOf({bookkeeping.attr(c10::str("activation_", i)).toModule(),
                                         bookkeeping.attr(c10::str("weight_", i)).toModule()},
                                        ""));
  }
  return settings;
}

std::map<Slot, IValue> initialStateOf(const Module& prepared) {
  const Module bookkeeping = bookkeepingOf(prepared);
  const auto paths = load<Strings>(bookkeeping, "state_paths");
  std::map<Slot, IValue> state;
  for (size_t i = 0; i < paths.size(); ++i) {
    if (const auto found = findAttribute(prepared, paths[i]))
      state[{found->first._ivalue().get(), found->second}] = bookkeeping.attr(c10::str("state_", i));
  }
  return state;
}

bool wasCalled(const Module& bookkeeping) {
  return load<bool>(bookkeeping, "was_called");
}

Strings privateHelpersOf(const Module& bookkeeping) {
  return load<Strings>(bookkeeping, "private_helpers");
}

void carryCalibration(const Module& earlier, const Module& later) {
  const auto probesByLayer = [](const Module& bookkeeping) {
    const auto texts = load<std::vector<Strings>>(bookkeeping, "layer_texts");
    const auto numbers = load<std::vector<Ints>>(bookkeeping, "layer_numbers");
    std::map<std::string, Ints> probes;
    for (size_t i = 0; i < texts.size(); ++i)
      probes[texts[i][0]] = {numbers[i].begin() + 2, numbers[i].end()};
    return probes;
  };
  const Module from = bookkeepingOf(earlier), to = bookkeepingOf(later);
  auto seen = probesByLayer(from);
  for (const auto& [name, probes] : probesByLayer(to)) {
    for (size_t i = 0; probes.size() == seen[name].size() && i < probes.size(); ++i) {
      Module probe = to.attr(probeName(probes[i])).toModule();
      for (const auto& buffer : from.attr(probeName(seen[name][i])).toModule().named_buffers())
        probe.setattr(buffer.name, buffer.value.clone());
    }
  }
  if (from.hasattr("attention_lengths") && to.hasattr("attention_lengths")) {
    const Ints lengths = load<Ints>(from, "attention_lengths");
    if (lengths.size() == load<Ints>(to, "attention_lengths").size())
      Module(to).setattr("attention_lengths", lengths);
  }
  for (const std::string& path : load<Strings>(from, "state_paths")) {
    const auto [owner, name] = *findAttribute(earlier, path);
    findAttribute(later, path)->first.setattr(name, owner.attr(name));
  }
}

Layers recoverLayers(Program& program, const Module& bookkeeping) {
  std::map<std::pair<const Graph*, size_t>, int64_t> numbersByResult;
  for (Method& method : program.methods) {
    const auto nodes = allNodes(*method.graph);
    for (Node* node : nodes | std::views::reverse) {
      if (node->kind() != prim::CallMethod || !isInBookkeeping(node->input(0))) continue;
      if (node->s(attr::name) == "mark")
        numbersByResult[{method.graph.get(), node->input(1)->unique()}] =
            *torch::jit::constant_as<int64_t>(node->input(2));
      if (node->s(attr::name) == "note_attention")
        markAttentionLength(node->input(1)->node(),
                            load<Ints>(bookkeeping, "attention_lengths")
                                .at(*torch::jit::constant_as<int64_t>(node->input(3))));
      node->output()->replaceAllUsesWith(Builder::before(node).constant(IValue()));
      node->destroy();
    }
    removeDeadCode(*method.graph);
  }
  simplify(program);

  const auto texts = load<std::vector<Strings>>(bookkeeping, "layer_texts");
  const auto numbers = load<std::vector<Ints>>(bookkeeping, "layer_numbers");
  const Ints learned = bookkeeping.attr("layers_learned", Ints(texts.size())).toIntVector();
  std::map<int64_t, Layer> layers;
  for (const Method& method : program.methods) {
    for (Node* node : allNodes(*method.graph)) {
      if (!opOf(node) || !opOf(node)->isLayer()) continue;
      const auto marked = numbersByResult.find({method.graph.get(), node->output(0)->unique()});
      if (marked == numbersByResult.end()) continue;
      const int64_t i = marked->second;
      const LayerReport report{
          texts.at(i)[0], texts[i][1], method.path(), texts[i][2], Precision::Float, "", "", numbers[i][0]};
      layers[i] = {node, report, numbers[i][1], {numbers[i].begin() + 2, numbers[i].end()}};
      layers[i].hasLearnedQParams = learned[i] != 0;
      markWorkOf(node, {&layers[i]});
    }
  }
  const auto ordered = std::views::values(layers);
  return {ordered.begin(), ordered.end()};
}

}  // namespace jitquant
