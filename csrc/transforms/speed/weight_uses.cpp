#include "transforms/speed/weight_uses.h"

namespace jitquant {

bool isDynamicLinear(const Layer& layer) {
  return layer.node && layer.choosesRanges() && is(layer.node, "aten::linear");
}

WeightUses::WeightUses(const Layers& layers, StaticValues& statics) : statics_(statics) {
  for (const Layer& layer : layers) {
    if (isDynamicLinear(layer)) ++counts_[*statics.identity(layer.node->input(1))];
  }
}

int64_t WeightUses::of(const Layer& layer) const {
  return counts_.at(*statics_.identity(layer.node->input(1)));
}

}  // namespace jitquant
