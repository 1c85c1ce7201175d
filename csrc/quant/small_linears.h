// A kernel that quantizes its input at each call pays for that with passes over it, and a small or narrow
// linear layer has too few products to win them back.
#pragma once

#include "backend/backend.h"
#include "quant/calibration.h"

namespace jitquant {

// The linear layers that would be slower than float in this precision, on inputs like those of calibration.
// Layers that share a weight go together, so that the file holds it once.
std::set<const Layer*> linearsTooSmallFor(Precision precision, const Layers& layers, const Backend& backend,
                                          const Calibration& calibration, StaticValues& statics);

}  // namespace jitquant
