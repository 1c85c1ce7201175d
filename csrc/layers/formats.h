// Number formats. How a layer stores its weights and how it treats its activations are separate axes, and a
// precision is a name for one pair of them.
#pragma once

#include <jitquant/types.h>

namespace jitquant {

// Per-tensor qparams. A quantized value q stands for scale * (q - zeroPoint).
struct UInt8QParams {
  static constexpr int kQMax = 255;

  double scale = 1;
  int64_t zeroPoint = 0;

  // With the finest scale that holds this range, and zero.
  static UInt8QParams spanning(double low, double high);

  double low() const { return scale * static_cast<double>(-zeroPoint); }
  double high() const { return scale * static_cast<double>(kQMax - zeroPoint); }
};

struct LearnedQParams {
  UInt8QParams grid;
  int64_t qmax = 0;  // below 255 if training left room for 16-bit accumulators
};

enum class WeightFormat {
  Float32,
  Float16,
  Int8,    // signed, with a scale for the tensor or for each output channel
  Table8,  // unsigned, with a scale and an offset for each row
  Table4,
  Int4,  // unsigned, with a scale and an offset for each group of inputs
};

enum class ActivationMode {
  Float,
  Static,   // qparams from calibration
  Dynamic,  // per-tensor qparams, chosen at each call
  PerRow,   // per-token qparams, chosen at each call, so that no row depends on another
};

struct Format {
  WeightFormat weights = WeightFormat::Float32;
  ActivationMode activations = ActivationMode::Float;

  bool isTable() const { return weights == WeightFormat::Table8 || weights == WeightFormat::Table4; }
  bool operator==(const Format&) const = default;
};

Format formatOf(Precision precision);
Precision precisionOf(const Format& format);

// The names are those of recipes and reports.
std::string_view nameOf(Precision precision);
Precision precisionNamed(std::string_view name);

}  // namespace jitquant
