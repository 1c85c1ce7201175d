// Observers that a device can use again and again, with no help from Python.
#pragma once

#include "ir/program.h"

namespace jitquant {

// Gives the module's class a method reset(), which restores the state that the module has now.
void addReset(Module module);

// A module whose measure(weight) gives the scale and zero point of that weight alone.
Module weightMeasurer(const Module& owner, const Module& observer);

}  // namespace jitquant
