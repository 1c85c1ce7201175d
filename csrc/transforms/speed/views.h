// Each op costs the interpreter a microsecond or two, and traced code has many that do nothing.
#pragma once

#include "ops/shapes.h"

namespace jitquant {

// Sizes that are known become constants, and equal ones are read once. Reshapes and casts that change nothing
// go, and so do those around a linear layer that only flatten its rows.
//
//   linear(x.view(-1, k), w).view(*x.shape[:-1], n)      becomes      linear(x, w)
//   cat([cat([a, b]), c])                                becomes      cat([a, b, c])
//
// Nodes that lose their readers are left for the removal of dead code.
void simplifyViews(Graph& graph, Shapes& shapes, const Aliasing& aliasing, StaticValues& statics);

}  // namespace jitquant
