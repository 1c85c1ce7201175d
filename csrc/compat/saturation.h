// Without VNNI, x86 adds products of an activation and a weight in pairs, in 16 bits. Observers prevent
// overflow with reduce_range, but tanh and sigmoid fill all 8 bits of their fixed grids.
#pragma once

#include "analysis/static_values.h"

namespace jitquant {

// Warns if a layer reads such a grid, and has weights large enough to saturate.
void warnOfFullGrids(Graph& graph, StaticValues& statics, Warnings& warnings);

}  // namespace jitquant
