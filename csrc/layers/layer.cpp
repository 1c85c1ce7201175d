#include "layers/layer.h"

#include "ir/marks.h"
#include "ops/guards.h"
#include "ops/table.h"

namespace jitquant {
namespace {

bool isLayer(Node* node, StaticValues& statics) {
  const Op* op = opOf(node);
  return op && op->isLayer() && !statics.isStatic(node->output(0));
}

// A function such as F.multi_head_attention_forward runs layers that belong to a submodule of its caller.
std::string layerPath(Node* node, StaticValues& statics) {
  const std::string caller = pathOf(node);
  const auto weights = weightUses(node);
  Value* weight = weights.empty() ? nullptr : floatWeight(valueOf(weights[0]));
  if (!weight || !statics.isStatic(weight)) return caller;
  const std::string owner = ownerPathOf(weight);
  return caller.empty() || owner.starts_with(caller + ".") ? owner : caller;
}

int64_t weightBytes(Node* node, StaticValues& statics) {
  int64_t bytes = 0;
  for (const Use& use : weightUses(node)) {
    if (const auto weight = statics.tensor(floatWeight(valueOf(use))))
      bytes += weight->numel() * weight->element_size();
  }
  return bytes;
}

std::string plainName(const LayerReport& report, const Op& op) {
  const bool ownsPath = !report.path.empty() && op.rule != Rule::Scalar && !op.joinsTensors();
  const std::string name =
      ownsPath ? report.path : report.path + ":" + report.op.substr(report.op.rfind(':') + 1);
  return report.method == "forward" ? name : report.method + "/" + name;
}

}  // namespace

void Layer::decline(std::string reason) {
  report.precision = Precision::Float;
  report.reason = std::move(reason);
}

void numberRepeats(Layers& layers, const std::vector<int>& generations) {
  std::unordered_map<std::string, int> counts;
  for (const int generation : std::set(generations.begin(), generations.end())) {
    for (size_t i = 0; i < layers.size(); ++i) {
      if (generations[i] != generation) continue;
      std::string& name = layers[i].report.name;
      if (const int count = ++counts[name]; count > 1) name += "#" + std::to_string(count);
    }
  }
}

Layers findLayers(Program& program, StaticValues& statics) {
  Layers layers;
  std::vector<int> generations;
  for (const Method& method : program.methods) {
    for (Node* node : allNodes(*method.graph)) {
      if (!isLayer(node, statics)) continue;
      LayerReport report;
      report.path = layerPath(node, statics);
      report.method = method.path();
      report.op = node->kind().toQualString();
      report.weightBytes = weightBytes(node, statics);
      report.name = plainName(report, *opOf(node));
      generations.push_back(std::max(opOf(node)->generation, markedGeneration(node)));
      layers.push_back({node, std::move(report)});
    }
  }
  numberRepeats(layers, generations);
  std::ranges::stable_partition(layers, [](const Layer& layer) { return layer.report.method == "forward"; });
  return layers;
}

bool isAnyQuantized(const Layers& layers) {
  return std::ranges::any_of(layers, [](const Layer& layer) { return !layer.has(Precision::Float); });
}

std::unordered_map<Node*, Layer*> layersByNode(Layers& layers) {
  std::unordered_map<Node*, Layer*> index;
  for (Layer& layer : layers) {
    if (layer.node) index.emplace(layer.node, &layer);
  }
  return index;
}

}  // namespace jitquant
