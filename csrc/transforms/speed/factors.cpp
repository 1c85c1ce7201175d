#include "ir/builder.h"
#include "transforms/speed/speed.h"
#include "transforms/speed/weight_uses.h"

namespace jitquant {
namespace {

// Within these, a row is rounded to the same integers whatever its size.
constexpr double kMinWeight = 1e-9, kLargestWeight = 1e9;

struct Scaling {
  Layer* layer;
  Node* node;
  Value* factor;
  bool divides;
};

std::optional<Scaling> findScaling(Layer& layer) {
  Value* output = layer.node->output();
  Node* user = soleUser(output);
  if (!user || user->inputs().size() != 2 || user->owningBlock() != layer.node->owningBlock())
    return std::nullopt;
  const bool first = user->input(0) == output, divides = isAnyOf(user, {"aten::div", "aten::div_"});
  if (!is(user, "aten::mul") && !(first && (divides || is(user, "aten::mul_")))) return std::nullopt;
  return Scaling{&layer, user, user->input(first ? 1 : 0), divides};
}

// One factor for each output channel, if they are static and keep the weights in range.
std::optional<at::Tensor> channelFactors(const Scaling& scaling, StaticValues& statics) {
  const auto number = statics.number(scaling.factor);
  const auto given =
      number ? at::full({1}, *number, at::kDouble).to(at::kFloat) : statics.tensor(scaling.factor);
  if (!given || given->scalar_type() != at::kFloat || given->layout() != at::kStrided || given->dim() != 1)
    return std::nullopt;
  const at::NoGradGuard noGrad;
  const at::Tensor weight = *statics.tensor(scaling.layer->node->input(1));
  if (given->size(0) != 1 && given->size(0) != weight.size(0)) return std::nullopt;
  const at::Tensor factors = (scaling.divides ? given->reciprocal() : given->detach()).expand(weight.size(0));
  const at::Tensor sizes = at::maximum(weight.amax(1), -weight.amin(1)) * factors.abs();
  const bool fits = ((sizes == 0) | ((sizes >= kMinWeight) & (sizes <= kLargestWeight))).all().item<bool>();
  return fits ? std::optional(factors.contiguous()) : std::nullopt;
}

void fold(const Scaling& scaling, Value* factors, StaticValues& statics) {
  Node* linear = scaling.layer->node;
  Builder builder = Builder::before(linear);
  linear->replaceInput(
      1, builder.call("aten::mul", {linear->input(1), builder.call("aten::unsqueeze", {factors, 1})}));
  if (!statics.get(linear->input(2))->isNone())
    linear->replaceInput(2, builder.call("aten::mul", {builder.unwrap(linear->input(2)), factors}));
  scaling.node->output()->replaceAllUsesWith(linear->output());
  scaling.node->destroy();
}

}  // namespace

void foldFactors(Layers& layers, StaticValues& statics) {
  const auto index = layersByNode(layers);
  const WeightUses uses(layers, statics);
  std::map<std::tuple<size_t, size_t, bool>, std::vector<Scaling>> alike;
  for (Layer& layer : layers) {
    const auto scaling = isDynamicLinear(layer) ? findScaling(layer) : std::nullopt;
    const auto factor = scaling ? statics.identity(scaling->factor) : std::nullopt;
    if (!factor || (index.contains(scaling->node) && !index.at(scaling->node)->has(Precision::Float)))
      continue;
    alike[{*statics.identity(layer.node->input(1)), *factor, scaling->divides}].push_back(*scaling);
  }
  std::erase_if(
      alike, [&](const auto& entry) { return std::ssize(entry.second) != uses.of(*entry.second[0].layer); });

  for (const std::vector<Scaling>& scalings : std::views::values(alike)) {
    const auto factors = channelFactors(scalings[0], statics);
    if (!factors) continue;
    for (const Scaling& scaling : scalings) {
      if (const auto own = index.find(scaling.node); own != index.end()) {
        own->second->decline("it is folded into the weights of the linear layer before it");
        own->second->node = nullptr;
      }
      fold(scaling, Builder::before(scaling.layer->node).constant(*factors), statics);
    }
  }
}

}  // namespace jitquant
