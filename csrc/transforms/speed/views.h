// Removes views, casts and copies that change nothing.
#pragma once

#include "ops/shapes.h"

namespace jitquant {

// Sizes that are known become constants, and equal ones are read once. Reshapes and casts that change nothing
// go, and so do those around a linear layer that only flatten its rows.
//
//   linear(x.view(-1, k), w).view(*x.shape[:-1], n)      becomes      linear(x, w)
//   x.transpose(1, 2).transpose(1, 2)                    becomes      x
//   x.view(a, b, c).view(d, e)                           becomes      x.view(d, e)
//   cat([cat([a, b]), c])                                becomes      cat([a, b, c])
//
// Nodes that lose their readers are left for the removal of dead code. A cat that `isKept` keeps its parts.
void simplifyViews(Graph& graph, Shapes& shapes, const Aliasing& aliasing, StaticValues& statics,
                   const std::function<bool(Node*)>& isKept);

}  // namespace jitquant
