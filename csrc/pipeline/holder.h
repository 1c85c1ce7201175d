// What a prepared module carries from prepare to convert, in its submodule `_jitquant`. It holds only
// what TorchScript can save: the settings, the probes, the layers, and the state before calibration.
#pragma once

#include "plan/settings.h"

namespace jitquant {

constexpr const char* kHolder = "_jitquant";

// Attaches a holder to `prepared`, which was assembled from `program`.
Module attachHolder(Module& prepared, const Program& program, const Settings& settings);

// Stores the layers, and leaves a call after each that names it. Nothing else about a node survives a save.
void markLayers(Module& holder, const Layers& layers);

// Refuses a format that is newer than this release.
Module holderOf(const Module& prepared);
bool wasCalled(const Module& holder);
Settings settingsIn(const Module& holder);
std::map<Slot, IValue> initialStateOf(const Module& prepared);
std::vector<std::string> privateHelpersOf(const Module& holder);

// Takes the probes and marks out of the program's graphs, and resolves what has become static.
Layers recoverLayers(Program& program, const Module& holder);

}  // namespace jitquant
