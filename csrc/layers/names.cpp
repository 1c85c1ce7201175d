#include "layers/names.h"

#include "ir/marks.h"
#include "ops/guards.h"
#include "ops/table.h"

namespace jitquant {
namespace {

constexpr const char* kAliases = "layer_aliases";
using StoredAliases = c10::Dict<std::string, std::string>;

struct SourceLine {
  std::string file, number;
};

// The tracer stores Python's stack in place of source text, the innermost frame first: `file(line):
// function`.
std::vector<SourceLine> tracedFrames(const std::string& text) {
  std::vector<SourceLine> frames;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    const size_t close = line.rfind("): "), open = line.rfind('(', close);
    if (close == std::string::npos || open == std::string::npos) break;
    frames.push_back({line.substr(0, open), line.substr(open + 1, close - open - 1)});
  }
  return frames;
}

// The innermost line of the model's own code, as `file.py:12`. Every convolution has the same line in
// torch.nn.
std::string ownLineOf(Node* node) {
  const auto range = node->sourceRange().findSourceRangeThatGenerated().value_or(node->sourceRange());
  const auto place = range.file_line_col();
  if (!place) return "";
  std::vector<SourceLine> frames = tracedFrames(range.text().str());
  if (frames.empty() || frames[0].file != std::get<0>(*place))
    frames = {{std::get<0>(*place), std::to_string(std::get<1>(*place))}};
  for (auto& [file, number] : frames) {
    std::ranges::replace(file, '\\', '/');
    const auto has = [&path = file](const char* part) { return path.find(part) != std::string::npos; };
    // Beyond the tracer lies the code that called it. `code/__torch__` is the file's own generated code.
    if (has("/torch/jit/") || has("code/__torch__") || !file.ends_with(".py")) break;
    if (!has("/torch/nn/") && !has("/torch/ao/") && !has("/torch/functional.py") && !has("/torch/_"))
      return file.substr(file.rfind('/') + 1) + ":" + number;
  }
  return "";
}

// The layers with the names that `nameOf` gives, numbered where they repeat.
Layers renamed(Layers layers, const std::function<std::string(const Layer&)>& nameOf) {
  std::vector<int> generations;
  for (Layer& layer : layers) {
    generations.push_back(std::max(opOf(layer.node)->generation, markedGeneration(layer.node)));
    if (!layer.report.path.empty()) continue;  // in a submodule that freezing preserved
    const std::string name = nameOf(layer), &method = layer.report.method;
    // With nothing to add, it keeps its number. Counted anew, it would take the old name of another layer.
    if (name == c10::str(":", layer.node->kind().toUnqualString())) continue;
    layer.report.name = method == "forward" ? name : method + "/" + name;
  }
  numberRepeats(layers, generations);
  return layers;
}

}  // namespace

bool standsForModule(Node* node) {
  const Op* op = opOf(node);
  return op ? op->isLayer() && op->rule != Rule::Scalar && !op->joinsTensors()
            : is(node, "aten::_convolution");
}

std::string pathBeforeFreezing(Node* node) {
  constexpr std::string_view kRoot = "self.";
  for (Value* input : node->inputs()) {
    while (!input->node()->inputs().empty() &&
           isAnyOf(input->node(), {"aten::t", "aten::transpose", "prim::ListConstruct"}))
      input = input->node()->input(0);
    const bool holdsTensors = isTensor(input) || *input->type() == *c10::ListType::ofTensors();
    if (input->node()->kind() == prim::Constant && holdsTensors && input->debugName().starts_with(kRoot))
      return parentPath(input->debugNameBase().substr(kRoot.size()));
  }
  return "";
}

std::string nameFromSource(Node* node, const std::optional<at::Tensor>& weight) {
  return c10::str(ownLineOf(node), ":", node->kind().toUnqualString(),
                  weight ? ":" + c10::Join("x", weight->sizes()) : "");
}

Aliases giveReadableNames(Layers& layers, const Module& root, StaticValues& statics) {
  if (root.hasattr("training")) return {};  // freezing removes it
  const auto fromSource = [&](const Layer& layer) {
    const std::vector<Use> weights = weightUses(layer.node);
    return nameFromSource(layer.node,
                          weights.empty() ? std::nullopt : statics.tensor(floatWeight(valueOf(weights[0]))));
  };
  const auto formerPath = [](const Layer& layer) {
    return standsForModule(layer.node) ? pathBeforeFreezing(layer.node) : "";
  };
  const Layers saved = renamed(layers, fromSource);
  Layers readable = renamed(layers, [&](const Layer& layer) {
    const std::string path = formerPath(layer);
    return path.empty() ? fromSource(layer) : path;
  });
  Aliases aliases;
  for (size_t i = 0; i < layers.size(); ++i) {
    LayerReport& report = readable[i].report;
    if (report.path.empty()) report.path = formerPath(layers[i]);
    aliases.emplace(layers[i].report.name, report.name);
    aliases.emplace(saved[i].report.name, report.name);
  }
  std::erase_if(aliases, [](const auto& alias) { return alias.first == alias.second; });
  layers = std::move(readable);
  return aliases;
}

Choices withCurrentNames(const Choices& choices, const Aliases& aliases) {
  Choices current;
  for (const auto& [name, choice] : choices) {
    const auto alias = aliases.find(name);
    const auto [entry, isNew] = current.emplace(alias == aliases.end() ? name : alias->second, choice);
    if (!isNew && entry->second.precision != choice.precision)
      fail("layer '", entry->first, "' is given two precisions, under two of its names");
  }
  return current;
}

void storeAliases(Module& bookkeeping, const Aliases& aliases) {
  StoredAliases stored;
  for (const auto& [alias, name] : aliases) stored.insert(alias, name);
  bookkeeping.register_attribute(kAliases, c10::getTypePtr<StoredAliases>(), stored);
}

Aliases aliasesIn(const Module& bookkeeping) {
  Aliases aliases;
  for (const auto& entry : bookkeeping.attr(kAliases, StoredAliases()).toGenericDict())
    aliases.emplace(entry.key().toStringRef(), entry.value().toStringRef());
  return aliases;
}

}  // namespace jitquant
