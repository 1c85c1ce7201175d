// What a prepared module carries from prepare to convert, in its submodule `_jitquant`. It holds only
// what TorchScript can save: the settings, the probes, the layers, and the state before calibration.
#pragma once

#include "quant/settings.h"

namespace jitquant {

constexpr const char* kBookkeeping = "_jitquant";

// What the result must offer besides the root's methods, by path.
struct Interface {
  std::vector<std::string> callable;  // submodules
  std::vector<std::string> readable;  // attributes
  std::vector<std::string> settable;  // attributes that the code must read at each call
};

// Attaches it to `prepared`, which was assembled from `program`, and to each callable submodule.
Module attachBookkeeping(Module& prepared, const Program& program, const Settings& settings,
                         const Interface& interface);

// Stores the layers, and leaves a call after each that names it. Nothing else about a node survives a save.
void markLayers(Module& bookkeeping, const Layers& layers);

// Records the lengths that each softmax and fused attention meets. recoverLayers marks their nodes.
void watchAttention(Program& program, Module& bookkeeping);

// The layers that were folded into others. They are in no plan, but a recipe may name them.
void storeFoldedLayers(Module& bookkeeping, const std::vector<LayerReport>& folded);

// Refuses a format that is newer than this release.
Module bookkeepingOf(const Module& prepared);
bool wasCalled(const Module& bookkeeping);
Interface interfaceIn(const Module& bookkeeping);
Settings settingsIn(const Module& bookkeeping);
std::map<Slot, IValue> initialStateOf(const Module& prepared);
std::vector<std::string> privateHelpersOf(const Module& bookkeeping);

// Lets calibration go on in `later`, which was prepared from the same model with our own statistics, and may
// have more methods: it gets the state of `earlier`, and what the probes of the same layers have seen.
void carryCalibration(const Module& earlier, const Module& later);

// Takes the probes and marks out of the program's graphs, and resolves what has become static.
Layers recoverLayers(Program& program, const Module& bookkeeping);

}  // namespace jitquant
