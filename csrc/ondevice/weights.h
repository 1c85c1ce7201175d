// The float weights of a module that goes to a device: they must be attributes, and are freed when packed.
#pragma once

#include "ir/builder.h"
#include "ir/program.h"

namespace jitquant {

// Freezing made the weights constants, which can be neither trained nor freed.
void turnConstantsIntoAttributes(Module& root, const std::vector<std::string>& methods);

// Says which attributes of `program`, which holds one method, the device may change before it quantizes.
// `state` is what any method of the module changes.
void markChangeable(Program& program, const std::set<Slot>& state);

// Empties the attributes whose tensors all lie in `storage`.
void insertFree(Builder& builder, const Module& root, const std::set<const void*>& storage);

}  // namespace jitquant
