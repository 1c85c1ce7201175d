#include "quant/ladders.h"

#include "ops/conv.h"
#include "ops/table.h"
#include "quant/precision.h"

namespace jitquant {
namespace {

// A layer whose shapes calibration did not show counts as if it read one row.
Workload workloadOf(const Layer& layer, const Calibration& calibration, StaticValues& statics) {
  const double weights = static_cast<double>(layer.report.weightBytes) / sizeof(float);
  if (opOf(layer.node)->isLookup()) return {};
  const auto conv = convOf(layer.node, statics);
  Workload work{weights, weights};
  for (const int64_t probe : layer.probes) {
    std::optional<SeenChannels> seen;
    for (int64_t dims = 0; dims <= 3 && !seen; ++dims) seen = calibration.channels(probe, dims);
    if (!seen) continue;
    const double rows = seen->stats.count() / static_cast<double>(seen->calls),
                 channels = static_cast<double>(seen->stats.channels());
    work.activations += rows * (layer.probes.size() > 1 ? channels : channels + weights / channels);
    if (probe == (conv && !conv->transposed ? layer.probes.back() : layer.probes.front()))
      work.multiplyAdds = rows * weights;
  }
  return work;
}

}  // namespace

std::vector<Ladder> laddersOf(const Layers& layers, const Settings& settings, const Backend& backend,
                              const Calibration& calibration, StaticValues& statics) {
  std::vector<Ladder> ladders;
  std::map<std::pair<bool, size_t>, size_t> firstUsers;
  for (const Layer& layer : layers) {
    if (layer.has(Precision::Float) || hasRule(layer.node, Rule::Scalar)) continue;
    Ladder ladder{layer.report.name, layer.report.op, ladders.size(), {}};
    if (const auto weights = weightUses(layer.node); !weights.empty())
      ladder.weight = firstUsers
                          .try_emplace({opOf(layer.node)->isLookup(), *statics.identity(valueOf(weights[0]))},
                                       ladder.weight)
                          .first->second;

    const Workload work = workloadOf(layer, calibration, statics);
    const auto add = [&](Precision precision) {
      const double share = precision == Precision::Float ? 1 : precision == Precision::Int4 ? 0.16 : 0.25;
      ladder.rungs.push_back({precision, backend.cost(work, formatOf(precision)),
                              share * static_cast<double>(layer.report.weightBytes)});
    };
    add(layer.report.precision);
    for (const Precision precision : {Precision::PerRow, Precision::WeightOnly}) {
      // With Q/DQ nodes, a short convolution could have per-token qparams, but no other convolution.
      if (layer.has(Precision::WeightOnly) || layer.has(precision) ||
          (precision == Precision::PerRow && !layer.has(Precision::Dynamic) &&
           hasFamily(layer.node, Family::Conv) && !backend.capabilities().perWindowConvolutions))
        continue;
      Layer tried = layer;
      const Choice choice{precision};
      choosePrecision(tried, settings, &choice, backend, statics);
      if (tried.has(precision)) add(precision);
    }
    add(Precision::Float);
    ladders.push_back(std::move(ladder));
  }
  return ladders;
}

}  // namespace jitquant
