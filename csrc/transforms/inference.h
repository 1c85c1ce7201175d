// What is left in a module of its training.
#pragma once

#include "ir/program.h"

namespace jitquant {

// Refuses tensors that are not on the CPU, and says if training mode will be turned off.
void checkSource(const Program& program, Warnings& warnings);

// Quantization-aware training: the ranges stay what they are now, also if their observers were left on.
void stopObserving(Program& program, Warnings& warnings);

void warnIfTracedInTraining(const Program& program, Warnings& warnings);

}  // namespace jitquant
