// Which attributes are state, and so cannot be taken for constants.
#pragma once

#include "ir/program.h"

namespace jitquant {

// Adds the storages and containers that a value holds.
void collectStorage(const IValue& value, std::set<const void*>& found);

// An upper bound that needs no inlining: each attribute that some method of its class assigns.
std::set<Slot> assignableSlots(const Module& root);

// From the flat graphs: attributes that are assigned or written, those that share storage with them, and
// all of a submodule that is used as a value.
std::set<Slot> findState(const Program& program);

// The storages of the attributes that a flat graph reads.
std::set<const void*> storageReadBy(Graph& graph, const Module& root);

}  // namespace jitquant
