#include "layers/origins.h"

#include "layers/names.h"

namespace jitquant {
namespace {

constexpr int64_t kOriginsVersion = 1;

using Texts = std::vector<std::string>;
// The version; each distinct origin as its name, its note and its layers; the keys `method op`; and for each
// key, the origin of each such op in program order.
using OriginRecord = std::tuple<int64_t, std::vector<Texts>, Texts, std::vector<std::vector<int64_t>>>;

Symbol notFusedMark() {
  static const Symbol name = Symbol::attr("jitquant_not_fused");
  return name;
}

bool holdsTensor(const TypePtr& type) {
  return type->kind() == c10::TypeKind::TensorType ||
         std::ranges::any_of(type->containedTypes(), holdsTensor);
}

std::string recordKey(const Method& method, Node* node) {
  return method.path() + " " + node->kind().toQualString();
}

// The innermost scope is the module's path, as pathOf expects. The scopes around it are layers.
Texts markedLayers(Node* node) {
  Texts names;
  for (auto scope = node->scope(); scope && !scope->isRoot() && !scope->parent()->isRoot();) {
    scope = scope->parent();
    names.insert(names.begin(), scope->name().toUnqualString());
  }
  return names;
}

std::optional<at::Tensor> constantWeight(Node* node) {
  for (Value* input : node->inputs()) {
    const auto tensor = isTensor(input) ? torch::jit::constant_as<at::Tensor>(input) : std::nullopt;
    if (tensor && tensor->dim() > 1) return tensor;
  }
  return std::nullopt;
}

class OriginReader {
 public:
  explicit OriginReader(const Module& root) {
    forEachModule(root, [&](const std::string& path, const Module&) {
      if (path.empty() || path.find("_jitquant") != std::string::npos) return;
      leaves_.insert(path);
      leaves_.erase(parentPath(path));
    });
  }

  Origin of(Node* node, const Method& method) const {
    Origin origin{"", markedLayers(node), node->hasAttribute(notFusedMark()) ? node->s(notFusedMark()) : ""};
    origin.name = !origin.layers.empty()       ? origin.layers[0]
                  : method.path() == "forward" ? nameOf(node)
                                               : method.path() + "/" + nameOf(node);
    return origin;
  }

 private:
  std::string nameOf(Node* node) const {
    std::string path = pathOf(node);
    if (path.empty() && leaves_.empty()) {
      const bool isWeighted = standsForModule(node);
      path = isWeighted ? pathBeforeFreezing(node) : "";
      if (path.empty()) return nameFromSource(node, isWeighted ? constantWeight(node) : std::nullopt);
    }
    const bool isWhole = !path.empty() && (leaves_.contains(path) || standsForModule(node));
    return isWhole ? path : path + ":" + node->kind().toUnqualString();
  }

  std::set<std::string> leaves_;  // the submodules that have none of their own
};

// Replaces the origins of each kind of op that occurs as often as it did when they were stored.
void applyRecord(const IValue& stored, const Method& method, std::vector<std::pair<Node*, Origin>>& found) {
  if (const int64_t version = stored.toTupleRef().elements()[0].toInt(); version > kOriginsVersion) {
    fail("the names of the module's ops have format version ", version,
         " from a newer jitquant; this one reads up to version ", kOriginsVersion);
  }
  const auto [version, origins, keys, sequences] = stored.to<OriginRecord>();
  std::map<std::string, std::vector<Origin*>> byKey;
  for (auto& [node, origin] : found) byKey[recordKey(method, node)].push_back(&origin);
  for (size_t key = 0; key < keys.size(); ++key) {
    const std::vector<Origin*>& targets = byKey[keys[key]];
    if (targets.size() != sequences.at(key).size()) continue;
    for (size_t i = 0; i < targets.size(); ++i) {
      const Texts& texts = origins.at(sequences[key][i]);
      const std::string& note = texts.at(1);
      *targets[i] = {texts[0], {texts.begin() + 2, texts.end()}, note};
    }
  }
}

}  // namespace

bool computesTensor(Node* node) {
  if (node->kind().is_prim())
    return isAnyOf(node, {"prim::CallMethod", "prim::CallFunction", "prim::PythonOp", "prim::ConstantChunk"});
  return std::ranges::any_of(node->outputs(), [](Value* output) { return holdsTensor(output->type()); });
}

void markWorkOf(Node* node, const std::vector<const Layer*>& layers) {
  if (layers.empty()) return;
  auto scope = scopeFor("");
  for (const Layer* layer : layers) scope = scope->push(Symbol::scope(layer->report.name));
  node->setScope(scope->push(Symbol::scope(layers[0]->report.path)));
}

void markNotFused(Node* node, const std::string& note) {
  node->s_(notFusedMark(), node->hasAttribute(notFusedMark()) ? node->s(notFusedMark()) + "; " + note : note);
}

IValue recordOrigins(const Program& program, const Layers& layers) {
  std::map<std::string, Texts> mergedInto;
  for (const Layer& layer : layers) {
    if (layer.mergedInto) mergedInto[layer.mergedInto->report.name].push_back(layer.report.name);
  }
  const OriginReader reader(program.source);
  std::vector<Texts> origins;
  std::map<Texts, int64_t> indices;
  std::map<std::string, std::vector<int64_t>> sequences;
  for (const Method& method : program.methods) {
    for (Node* node : allNodes(*method.graph)) {
      if (!computesTensor(node)) continue;
      const Origin origin = reader.of(node, method);
      Texts texts{origin.name, origin.notFused};
      for (const std::string& layer : origin.layers) {
        texts.push_back(layer);
        std::ranges::copy(mergedInto[layer], std::back_inserter(texts));
      }
      const auto [entry, isNew] = indices.try_emplace(texts, std::ssize(origins));
      if (isNew) origins.push_back(texts);
      sequences[recordKey(method, node)].push_back(entry->second);
    }
  }
  const auto keys = std::views::keys(sequences);
  const auto values = std::views::values(sequences);
  return OriginRecord(kOriginsVersion, origins, Texts(keys.begin(), keys.end()),
                      std::vector<std::vector<int64_t>>(values.begin(), values.end()));
}

void storeOrigins(Module& result, const IValue& record) {
  result.register_attribute(kOrigins, c10::getTypePtr<OriginRecord>(), record);
}

std::vector<std::pair<Node*, Origin>> originsIn(const Method& method, const Module& root) {
  const OriginReader reader(root);
  std::vector<std::pair<Node*, Origin>> found;
  for (Node* node : allNodes(*method.graph)) {
    if (computesTensor(node)) found.emplace_back(node, reader.of(node, method));
  }
  if (root.hasattr(kOrigins)) applyRecord(root.attr(kOrigins), method, found);
  return found;
}

}  // namespace jitquant
