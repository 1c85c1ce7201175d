// The first steps of every pipeline: refuse what is not a float module, and bring the rest into one form.
#pragma once

#include "plan/settings.h"

namespace jitquant {

// Flattens and canonicalizes.
void takeIn(Program& program, bool tuned, Warnings& warnings);

// Full-range activations and weights together saturate on x86 CPUs without VNNI.
void warnOfSaturation(const Layers& layers, const Settings& settings, Warnings& warnings);

}  // namespace jitquant
