#include "pipeline/report.h"

#include <jitquant/jitquant.h>

namespace jitquant {
namespace {

constexpr int64_t kReportVersion = 1;

using Row = std::vector<std::string>;
using Stored = std::tuple<int64_t, std::vector<Row>>;

std::vector<Row> storedRows(const Module& module) {
  const auto parts = module.attr(kReport).toTuple();
  if (const int64_t version = parts->elements()[0].toInt(); version > kReportVersion) {
    fail("the module's report has format version ", version,
         " from a newer jitquant; this one reads up to version ", kReportVersion);
  }
  return parts->elements()[1].to<std::vector<Row>>();
}

}  // namespace

std::vector<LayerReport> reportsOf(const Layers& layers) {
  const auto reports = layers | std::views::transform(&Layer::report);
  return {reports.begin(), reports.end()};
}

void storeReport(Module& module, const Layers& layers) {
  std::vector<Row> rows = module.hasattr(kReport) ? storedRows(module) : std::vector<Row>();
  for (const Layer& layer : layers) {
    const LayerReport& report = layer.report;
    rows.push_back({report.name, report.path, report.method, report.op, std::string(nameOf(report.precision)),
                    report.kernel, report.reason, std::to_string(report.weightBytes), layer.notFused});
  }
  module.register_attribute(kReport, c10::getTypePtr<Stored>(), Stored(kReportVersion, rows));
}

std::vector<LayerReport> explain(const Module& module) {
  if (!module.hasattr(kReport)) fail("the module holds no report: it was not quantized by jitquant");
  std::vector<LayerReport> layers;
  for (const Row& row : storedRows(module)) {
    layers.push_back({row.at(0), row.at(1), row.at(2), row.at(3), precisionNamed(row.at(4)), row.at(5),
                      row.at(6), std::stoll(row.at(7))});
  }
  return layers;
}

std::vector<std::string> notFusedIn(const Module& module) {
  constexpr size_t kColumn = 8;  // older releases stored no such column
  std::vector<std::string> notes;
  for (const Row& row : storedRows(module)) notes.push_back(row.size() > kColumn ? row[kColumn] : "");
  return notes;
}

void warnIfNothingQuantized(const Layers& layers, Warnings& warnings) {
  if (isAnyQuantized(layers)) return;
  if (layers.empty())
    return warnings.push_back("nothing was quantized: the module has no op with an int8 kernel");
  const LayerReport& largest = std::ranges::max_element(layers, {}, [](const Layer& layer) {
                                 return layer.report.weightBytes;
                               })->report;
  warnings.push_back(c10::str("nothing was quantized; '", largest.name, "' stays in float because ",
                              largest.reason, " (jitquant.explain lists every layer)"));
}

}  // namespace jitquant
