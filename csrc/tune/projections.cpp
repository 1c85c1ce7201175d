#include "lower/kernels.h"
#include "ops/table.h"
#include "tune/strides.h"
#include "tune/tune.h"
#include "tune/weight_uses.h"

namespace jitquant {
namespace {

struct Group {
  std::vector<Layer*> layers;
  std::vector<Node*> views;
};

// Other readers, such as an activation, lose more on a strided input than the merge gains.
bool isSplitIntoHeads(Value* output) {
  return std::ranges::all_of(output->uses(), [](const Use& use) {
    return isAnyOf(use.user, {"aten::view", "aten::reshape", "aten::unflatten"}) ||
           hasRule(use.user, Rule::Metadata);
  });
}

// In program order, the layers that read one tensor in one block.
std::vector<Group> findGroups(Layers& layers) {
  std::unordered_map<Graph*, Aliasing> aliasings;
  std::map<std::pair<Value*, Block*>, size_t> positions;
  std::vector<Group> groups;
  for (Layer& layer : layers) {
    if (!isDynamicLinear(layer)) continue;
    Graph* graph = layer.node->owningGraph();
    const Aliasing& aliasing = aliasings.try_emplace(graph, *graph).first->second;
    Value* input = layer.node->input(0);
    if (aliasing.isPinned(input) || !isSplitIntoHeads(layer.node->output())) continue;
    const auto views = viewsThatNeedStrides(layer.node->output(), aliasing);
    if (!views) continue;
    const auto [position, isNew] = positions.try_emplace({input, layer.node->owningBlock()}, groups.size());
    Group& group = isNew ? groups.emplace_back() : groups[position->second];
    group.layers.push_back(&layer);
    group.views.insert(group.views.end(), views->begin(), views->end());
  }
  return groups;
}

void merge(const std::vector<Layer*>& layers, StaticValues& statics) {
  Builder builder = Builder::before(layers[0]->node);
  std::vector<Value*> weights, biases;
  std::vector<int64_t> widths;
  for (const Layer* layer : layers) {
    widths.push_back(statics.tensor(layer->node->input(1))->size(0));
    weights.push_back(builder.reuse(layer->node->input(1)));
    biases.push_back(biasOrZeros(builder, builder.reuse(layer->node->input(2)), weights.back(), statics));
  }
  const auto joined = [&](const std::vector<Value*>& parts) {
    return builder.call("aten::cat", {builder.list(c10::TensorType::get(), parts), 0});
  };
  Value* whole = builder.call("aten::linear", {layers[0]->node->input(0), joined(weights), joined(biases)});
  Value* list = builder.call("aten::split_with_sizes", {whole, widths, -1}, c10::ListType::ofTensors());
  Node* parts =
      builder.node("prim::ListUnpack", {list}, std::vector<TypePtr>(layers.size(), c10::TensorType::get()));
  for (size_t i = 0; i < layers.size(); ++i) {
    layers[i]->node->output()->replaceAllUsesWith(parts->output(i));
    std::exchange(layers[i]->node, nullptr)->destroy();
    layers[i]->report.kernel = "quantized::linear_dynamic";
  }
  layers[0]->node = whole->node();
}

}  // namespace

void mergeProjections(Layers& layers, StaticValues& statics) {
  const WeightUses uses(layers, statics);
  const auto weightsOf = [&](const Group& group) {
    std::vector<std::pair<size_t, int64_t>> weights;
    for (const Layer* layer : group.layers)
      weights.emplace_back(*statics.identity(layer->node->input(1)),
                           statics.tensor(layer->node->input(1))->size(1));
    return weights;
  };
  const std::vector<Group> groups = findGroups(layers);
  std::map<decltype(weightsOf(groups[0])), int64_t> repeats;
  for (const Group& group : groups) ++repeats[weightsOf(group)];

  std::vector<Node*> views;
  for (const Group& group : groups) {
    const auto weights = weightsOf(group);
    const bool sameWidth =
        std::ranges::all_of(weights, [&](const auto& each) { return each.second == weights[0].second; });
    const auto isOnlyUsedSo = [&](const Layer* layer) { return uses.of(*layer) == repeats[weights]; };
    if (group.layers.size() < 2 || !sameWidth || !std::ranges::all_of(group.layers, isOnlyUsedSo)) continue;
    merge(group.layers, statics);
    views.insert(views.end(), group.views.begin(), group.views.end());
  }
  replaceByReshapes(views);
}

}  // namespace jitquant
