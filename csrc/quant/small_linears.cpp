#include "quant/small_linears.h"

#include "ops/table.h"
#include "quant/workload.h"

namespace jitquant {

std::set<const Layer*> linearsTooSmallFor(Precision precision, const Layers& layers, const Backend& backend,
                                          const Calibration& calibration, StaticValues& statics) {
  std::vector<std::pair<const Layer*, size_t>> linears;  // with the identity of the weight
  std::map<size_t, bool> gains;                          // in any call that calibration saw
  for (const Layer& layer : layers) {
    const auto weight = hasFamily(layer.node, Family::Linear) && !layer.probes.empty()
                            ? statics.identity(layer.node->input(1))
                            : std::nullopt;
    if (!weight) continue;
    linears.emplace_back(&layer, *weight);
    if (calibration.channels(layer.probes[0], 0))
      gains[*weight] |= backend.beatsFloat(workloadOf(layer, calibration, statics), formatOf(precision));
  }
  std::set<const Layer*> small;
  for (const auto& [layer, weight] : linears) {
    if (gains.contains(weight) && !gains.at(weight)) small.insert(layer);
  }
  return small;
}

}  // namespace jitquant
