#include "ops/bias.h"
#include "ops/table.h"
#include "transforms/speed/speed.h"
#include "transforms/speed/strides.h"
#include "transforms/speed/weight_uses.h"

namespace jitquant {
namespace {

struct Group {
  std::vector<Layer*> layers;
  std::vector<Node*> views;
  std::vector<size_t> weights;  // their identities
  std::vector<int64_t> outputWidths;
  std::set<int64_t> inputWidths;
};

// Other readers, such as an activation, lose more on a strided input than the merge gains.
bool isSplitIntoHeads(Value* output) {
  return std::ranges::all_of(output->uses(), [](const Use& use) {
    return isAnyOf(use.user, {"aten::view", "aten::reshape", "aten::unflatten"}) ||
           hasRule(use.user, Rule::Metadata);
  });
}

// A part of the merged result has gaps between its rows, but its dimensions lie in the same order as before.
// These make a dense result in that order.
bool closesGaps(const Node* node) {
  if (node->kind() == prim::ListConstruct)
    return std::ranges::all_of(node->output()->uses(),
                               [](const Use& use) { return is(use.user, "aten::cat"); });
  return isAnyOf(node, {"aten::add", "aten::mul", "aten::neg", "aten::scaled_dot_product_attention"});
}

// In program order, the layers that read one tensor in one block.
std::vector<Group> findGroups(Layers& layers, StaticValues& statics) {
  std::unordered_map<Graph*, Aliasing> aliasings;
  std::map<std::tuple<Value*, Block*, Precision>, size_t> positions;
  std::vector<Group> groups;
  for (Layer& layer : layers) {
    if (!isDynamicLinear(layer)) continue;
    Graph* graph = layer.node->owningGraph();
    const Aliasing& aliasing = aliasings.try_emplace(graph, *graph).first->second;
    Value* input = layer.node->input(0);
    if (aliasing.isPinned(input) || !isSplitIntoHeads(layer.node->output())) continue;
    const auto views = viewsThatNeedStrides(layer.node->output(), aliasing, closesGaps);
    if (!views) continue;
    const auto [position, isNew] =
        positions.try_emplace({input, layer.node->owningBlock(), layer.report.precision}, groups.size());
    Group& group = isNew ? groups.emplace_back() : groups[position->second];
    group.layers.push_back(&layer);
    group.views.insert(group.views.end(), views->begin(), views->end());
    const at::Tensor weight = *statics.tensor(layer.node->input(1));
    group.weights.push_back(*statics.identity(layer.node->input(1)));
    group.outputWidths.push_back(weight.size(0));
    group.inputWidths.insert(weight.size(1));
  }
  return groups;
}

void merge(const Group& group, StaticValues& statics) {
  const std::vector<Layer*>& layers = group.layers;
  Builder builder = Builder::before(layers[0]->node);
  std::vector<Value*> weights, biases;
  for (const Layer* layer : layers) {
    weights.push_back(builder.reuse(layer->node->input(1)));
    biases.push_back(biasOrZeros(builder, builder.reuse(layer->node->input(2)), weights.back(), statics));
  }
  const auto joined = [&](const std::vector<Value*>& parts) {
    return builder.call("aten::cat", {builder.list(c10::TensorType::get(), parts), 0});
  };
  Value* whole = builder.call("aten::linear", {layers[0]->node->input(0), joined(weights), joined(biases)});
  Value* list =
      builder.call("aten::split_with_sizes", {whole, group.outputWidths, -1}, c10::ListType::ofTensors());
  Node* parts =
      builder.node("prim::ListUnpack", {list}, std::vector<TypePtr>(layers.size(), c10::TensorType::get()));
  for (size_t i = 0; i < layers.size(); ++i) {
    layers[i]->node->output()->replaceAllUsesWith(parts->output(i));
    std::exchange(layers[i]->node, nullptr)->destroy();
    if (i > 0) layers[i]->mergedInto = layers[0];
  }
  layers[0]->node = whole->node();
}

}  // namespace

void mergeProjections(Layers& layers, StaticValues& statics) {
  const WeightUses uses(layers, statics);
  const std::vector<Group> groups = findGroups(layers, statics);
  std::map<std::vector<size_t>, int64_t> repeats;
  for (const Group& group : groups) ++repeats[group.weights];

  std::vector<Node*> views;
  for (const Group& group : groups) {
    const auto isOnlyUsedSo = [&](const Layer* layer) { return uses.of(*layer) == repeats[group.weights]; };
    if (group.layers.size() < 2 || group.inputWidths.size() > 1 ||
        !std::ranges::all_of(group.layers, isOnlyUsedSo))
      continue;
    merge(group, statics);
    views.insert(views.end(), group.views.begin(), group.views.end());
  }
  replaceByReshapes(views);
}

}  // namespace jitquant
