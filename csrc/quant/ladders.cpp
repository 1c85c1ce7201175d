#include "quant/ladders.h"

#include "ops/conv.h"
#include "ops/table.h"
#include "quant/precision.h"

namespace jitquant {
namespace {

std::optional<SeenChannels> channelsAt(int64_t probe, const Calibration& calibration) {
  std::optional<SeenChannels> seen;
  for (int64_t dims = 0; dims <= 3 && !seen; ++dims) seen = calibration.channels(probe, dims);
  return seen;
}

// The tokens of a linear layer's input, or the pixels of an image. A layer whose shapes calibration did not
// show counts as if it read one.
double rowsAt(const std::vector<int64_t>& probes, size_t operand, const Calibration& calibration) {
  const auto seen = operand < probes.size() ? channelsAt(probes[operand], calibration) : std::nullopt;
  return seen ? seen->stats.count() / static_cast<double>(seen->calls) : 1;
}

Workload workloadOf(const Layer& layer, const Calibration& calibration, StaticValues& statics) {
  if (opOf(layer.node)->isLookup()) return {};
  Workload work{.weights = static_cast<double>(layer.report.weightBytes) / sizeof(float)};
  if (!hasRule(layer.node, Rule::Weighted)) {
    for (size_t i = 0; i < layer.probes.size(); ++i)
      (i + 1 < layer.probes.size() ? work.inputs : work.outputs) += elementsAt(layer.probes[i], calibration);
    return work;
  }
  const double rows = rowsAt(layer.probes, 0, calibration);
  const auto conv = convOf(layer.node, statics);
  if (!conv) {
    const auto width = static_cast<double>(statics.tensor(valueOf(weightUses(layer.node)[0]))->size(1));
    work.multiplyAdds = rows * work.weights;
    work.inputs = rows * width;
    work.outputs = work.multiplyAdds / std::max(width, 1.0);
    return work;
  }
  const double outputRows = layer.probes.size() > 1 ? rowsAt(layer.probes, 1, calibration) : rows;
  work.multiplyAdds = (conv->transposed ? rows : outputRows) * work.weights;
  work.inputs = rows * static_cast<double>(conv->inputChannels);
  work.outputs = outputRows * static_cast<double>(conv->outputChannels);
  work.windows = outputRows * static_cast<double>(conv->groups * conv->fanIn());
  work.isDepthwise = conv->isDepthwise();
  return work;
}

}  // namespace

double elementsAt(int64_t probe, const Calibration& calibration) {
  const auto seen = channelsAt(probe, calibration);
  return seen ? seen->stats.count() * static_cast<double>(seen->stats.channels()) /
                    static_cast<double>(seen->calls)
              : 0;
}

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
