// What is left in a module of where it was made: a GPU, or training mode.
#pragma once

#include "ir/program.h"

namespace jitquant {

// Refuses tensors that are not on the CPU, and says if training mode will be turned off.
void checkSource(const Program& program, Warnings& warnings);

// Points device constants at the CPU.
void moveToCpu(Program& program, Warnings& warnings);

void warnIfTracedInTraining(const Program& program, Warnings& warnings);

}  // namespace jitquant
