// The stages that every pipeline shares, at its start and at its end.
#pragma once

#include "backend/backend.h"
#include "quant/settings.h"
#include "transforms/canonical/learned_qparams.h"

namespace jitquant {

// Refuses what is not a float module. Flattens and canonicalizes the rest.
LearnedRanges takeIn(Program& program, const Backend& backend, Warnings& warnings);

// Warns of qconfigs that give activations and weights all 8 bits, if the backend's sums can saturate.
void warnOfSaturation(const Layers& layers, const Settings& settings, const Backend& backend,
                      Warnings& warnings);

// After a backend has lowered the layers, whose nodes are then gone: completes their reports.
void finishLowering(const Program& program, Layers& layers);

}  // namespace jitquant
