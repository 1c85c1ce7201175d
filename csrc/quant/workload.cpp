#include "quant/workload.h"

#include "ops/conv.h"
#include "ops/table.h"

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

}  // namespace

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

double elementsAt(int64_t probe, const Calibration& calibration) {
  const auto seen = channelsAt(probe, calibration);
  return seen ? seen->stats.count() * static_cast<double>(seen->stats.channels()) /
                    static_cast<double>(seen->calls)
              : 0;
}

}  // namespace jitquant
