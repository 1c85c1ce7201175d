// What holds after each stage. The checks run only if JITQUANT_VERIFY is set, as it is in the tests, and a
// failure is a bug of ours.
#pragma once

#include "layers/placement.h"

namespace jitquant {

bool isVerifying();

// Throws std::logic_error unless the invariant holds.
void expect(bool holds, std::string_view invariant, const std::string& where);

// No call is left whose target is known, and each write that can be private is.
void verifyFlat(const Program& program);

// Also, no layer is hidden in another spelling: a matmul with a constant matrix, or padding by name.
void verifyCanonical(const Program& program);

// Names are unique. A layer has a reason if, and only if, it is in float; else it has passed its guard.
void verifyPlan(const Layers& layers, StaticValues& statics);

// Each layer that is not in float has one record, in its format, whose operands exist before it runs.
void verifyPlacement(const Program& program, const Layers& layers, const Placement& placement);

// Each layer names a kernel or a reason, and no float op still reads a rounded weight or a dynamic triple.
void verifyLowered(const Program& program, const Layers& layers);

}  // namespace jitquant
