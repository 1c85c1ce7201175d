// The decisions, stored in the result so that they travel with its file.
#pragma once

#include "layers/layer.h"

namespace jitquant {

constexpr const char* kReport = "_jitquant_report";

std::vector<LayerReport> reportsOf(const Layers& layers);

// Adds to the report that the module has.
void storeReport(Module& module, const Layers& layers);

// Layer::notFused of each layer that `explain` lists. LayerReport is public, and keeps its fields.
std::vector<std::string> notFusedIn(const Module& module);

void warnIfNothingQuantized(const Layers& layers, Warnings& warnings);

}  // namespace jitquant
