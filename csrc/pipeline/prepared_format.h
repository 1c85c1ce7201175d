// What a prepared module carries from prepare to convert, in its submodule `_jitquant`. It holds only
// what TorchScript can save: the settings, the probes, the layers, and the state before calibration.
#pragma once

#include "quant/settings.h"

namespace jitquant {

constexpr const char* kBookkeeping = "_jitquant";

// Attaches a bookkeeping to `prepared`, which was assembled from `program`.
Module attachBookkeeping(Module& prepared, const Program& program, const Settings& settings);

// Stores the layers, and leaves a call after each that names it. Nothing else about a node survives a save.
void markLayers(Module& bookkeeping, const Layers& layers);

// Refuses a format that is newer than this release.
Module bookkeepingOf(const Module& prepared);
bool wasCalled(const Module& bookkeeping);
Settings settingsIn(const Module& bookkeeping);
std::map<Slot, IValue> initialStateOf(const Module& prepared);
std::vector<std::string> privateHelpersOf(const Module& bookkeeping);

// Takes the probes and marks out of the program's graphs, and resolves what has become static.
Layers recoverLayers(Program& program, const Module& bookkeeping);

}  // namespace jitquant
