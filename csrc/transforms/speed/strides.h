// Whether a tensor may be swapped for an equal one with other strides.
#pragma once

#include "analysis/aliasing.h"

namespace jitquant {

// Whether a node is a kernel whose result lies the same in memory, however its input does.
using TakesAnyStrides = std::function<bool(const Node*)>;

// Empty if code may tell the difference. Else the views that would have to become reshapes.
std::optional<std::vector<Node*>> viewsThatNeedStrides(Value* value, const Aliasing& aliasing,
                                                       const TakesAnyStrides& kernels = {});

void replaceByReshapes(std::vector<Node*> views);

}  // namespace jitquant
