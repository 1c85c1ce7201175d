#include "layers/formats.h"

#include "ir/graph.h"

namespace jitquant {
namespace {

struct NamedFormat {
  Precision precision;
  std::string_view name;
  Format format;
};

constexpr std::array kFormats{
    NamedFormat{Precision::Float, "float", {WeightFormat::Float32, ActivationMode::Float}},
    NamedFormat{Precision::Static, "static", {WeightFormat::Int8, ActivationMode::Static}},
    NamedFormat{Precision::Dynamic, "dynamic", {WeightFormat::Int8, ActivationMode::Dynamic}},
    NamedFormat{Precision::Float16, "float16", {WeightFormat::Float16, ActivationMode::Float}},
    NamedFormat{Precision::Table8, "table8", {WeightFormat::Table8, ActivationMode::Float}},
    NamedFormat{Precision::Table4, "table4", {WeightFormat::Table4, ActivationMode::Float}},
    NamedFormat{Precision::PerRow, "per_row", {WeightFormat::Int8, ActivationMode::PerRow}},
    NamedFormat{Precision::WeightOnly, "weight_only", {WeightFormat::Int8, ActivationMode::Float}},
    NamedFormat{Precision::Int4, "int4", {WeightFormat::Int4, ActivationMode::PerRow}},
};

}  // namespace

UInt8QParams UInt8QParams::spanning(double low, double high) {
  constexpr double kMinScale = 1e-12;
  low = std::min(low, 0.0);
  const double scale = static_cast<float>(std::max((std::max(high, 0.0) - low) / kQMax, kMinScale));
  return {scale, std::clamp<int64_t>(std::llround(-low / scale), 0, kQMax)};
}

Format formatOf(Precision precision) {
  return std::ranges::find(kFormats, precision, &NamedFormat::precision)->format;
}

Precision precisionOf(const Format& format) {
  return std::ranges::find(kFormats, format, &NamedFormat::format)->precision;
}

std::string_view nameOf(Precision precision) {
  return std::ranges::find(kFormats, precision, &NamedFormat::precision)->name;
}

Precision precisionNamed(std::string_view name) {
  const auto* found = std::ranges::find(kFormats, name, &NamedFormat::name);
  if (found == kFormats.end()) fail("'", name, "' is not a precision");
  return found->precision;
}

}  // namespace jitquant
