#include "quant/ladders.h"

#include "ops/table.h"
#include "quant/precision.h"
#include "quant/workload.h"

namespace jitquant {

std::vector<Ladder> laddersOf(const Layers& layers, const std::set<std::string>& stepping,
                              const Settings& settings, const Backend& backend,
                              const Calibration& calibration, StaticValues& statics) {
  std::vector<Ladder> ladders;
  std::map<std::pair<bool, size_t>, size_t> firstUsers;
  for (size_t index = 0; index < layers.size(); ++index) {
    const Layer& layer = layers[index];
    if (layer.has(Precision::Float) || hasRule(layer.node, Rule::Scalar)) continue;
    Ladder ladder{index, layer.report.name, layer.report.op, ladders.size(), {}};
    if (const auto weights = weightUses(layer.node); !weights.empty())
      ladder.weight = firstUsers
                          .try_emplace({opOf(layer.node)->isLookup(), *statics.identity(valueOf(weights[0]))},
                                       ladder.weight)
                          .first->second;

    const Workload work = workloadOf(layer, calibration, statics);
    const auto rungOf = [&](Precision precision) {
      const double share = precision == Precision::Float ? 1 : precision == Precision::Int4 ? 0.16 : 0.25;
      return Rung{precision, backend.cost(work, formatOf(precision)),
                  share * static_cast<double>(layer.report.weightBytes)};
    };
    const auto canHave = [&](Precision precision) {
      Layer tried = layer;
      const Choice choice{precision};
      choosePrecision(tried, settings, &choice, backend, statics);
      return tried.has(precision) && !layer.has(precision);
    };
    ladder.rungs.push_back(rungOf(layer.report.precision));
    if (stepping.contains(ladder.layer) && !layer.has(Precision::WeightOnly)) {
      const Rung perRow = rungOf(Precision::PerRow), weightOnly = rungOf(Precision::WeightOnly);
      // Quantizing each window can cost more than int8 saves, and weight_only is as small and more exact.
      const bool pays = !hasFamily(layer.node, Family::Conv) || perRow.time < weightOnly.time;
      if (pays && canHave(Precision::PerRow)) ladder.rungs.push_back(perRow);
      if (canHave(Precision::WeightOnly)) ladder.rungs.push_back(weightOnly);
    }
    ladder.rungs.push_back(rungOf(Precision::Float));
    ladders.push_back(std::move(ladder));
  }
  return ladders;
}

}  // namespace jitquant
