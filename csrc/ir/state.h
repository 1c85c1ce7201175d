// Which attributes are state, and so cannot be taken for constants.
#pragma once

#include "ir/program.h"

namespace jitquant {

// Adds the storages and containers that a value holds.
void collectStorage(const IValue& value, std::set<const void*>& found);

// An upper bound that needs no inlining: each attribute that some method of its class assigns.
std::set<Slot> assignableSlots(const Module& root);

// Sets `program.state` from the flat graphs: attributes that are assigned or written, those that
// share storage with them, and all of a submodule that is used as a value.
void findState(Program& program);

// The instance that a chain of GetAttr from self names now.
std::optional<Module> moduleAt(Value* value, const Module& root);

// Whether a module is used other than by reading or setting one of its attributes.
bool isUsedAsValue(Value* module);

}  // namespace jitquant
