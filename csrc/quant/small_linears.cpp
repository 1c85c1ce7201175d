#include "quant/small_linears.h"

#include "ops/table.h"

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
    const auto seen = calibration.channels(layer.probes[0], 0);
    if (!seen) continue;
    const double rows = seen->stats.count() / static_cast<double>(seen->calls),
                 width = static_cast<double>(seen->stats.channels()),
                 weights = static_cast<double>(layer.report.weightBytes) / sizeof(float);
    const Workload work{.multiplyAdds = rows * weights,
                        .weights = weights,
                        .inputs = rows * width,
                        .outputs = rows * weights / width};
    gains[*weight] |= backend.beatsFloat(work, formatOf(precision));
  }
  std::set<const Layer*> small;
  for (const auto& [layer, weight] : linears) {
    if (gains.contains(weight) && !gains.at(weight)) small.insert(layer);
  }
  return small;
}

}  // namespace jitquant
