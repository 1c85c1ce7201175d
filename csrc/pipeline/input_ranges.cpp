#include "pipeline/input_ranges.h"

#include "ops/table.h"
#include "pipeline/prepared_format.h"
#include "quant/calibration.h"

namespace jitquant {

std::map<std::string, std::pair<double, double>> inputRanges(const Module& prepared) {
  const Module bookkeeping = bookkeepingOf(prepared);
  Program program(prepared, interfaceIn(bookkeeping).callable);
  std::map<std::string, std::pair<double, double>> ranges;
  for (const Layer& layer : recoverLayers(program, bookkeeping)) {
    if (layer.probes.empty() || !hasRule(layer.node, Rule::Weighted)) continue;
    if (const auto seen = seenChannelsOf(bookkeeping.attr(probeName(layer.probes.front())).toModule())) {
      ranges[layer.report.name] = {seen->stats.low().min().item<double>(),
                                   seen->stats.high().max().item<double>()};
    }
  }
  return ranges;
}

}  // namespace jitquant
