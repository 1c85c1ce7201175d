// What callers use of a module besides its root's methods: submodules that they call, attributes that they
// read.
#pragma once

#include "layers/layer.h"

namespace jitquant {

// The paths of the submodules whose methods stay: those that `keep` names and, if the root has no forward,
// its children and all below a small child. Refuses a path that names neither a submodule nor an attribute.
std::vector<std::string> callableSubmodules(const Module& root, const std::vector<std::string>& keep);

// The paths of the public attributes that are not weights, in a canonical program.
std::vector<std::string> readableAttributes(const Program& program, const Layers& layers,
                                            StaticValues& statics);

}  // namespace jitquant
