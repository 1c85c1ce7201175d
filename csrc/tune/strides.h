// Whether a tensor may be swapped for an equal one with other strides.
#pragma once

#include "ir/aliasing.h"

namespace jitquant {

// Empty if code may tell the difference. Else the views that would have to become reshapes.
std::optional<std::vector<Node*>> viewsThatNeedStrides(Value* value, const Aliasing& aliasing);

void replaceByReshapes(std::vector<Node*> views);

}  // namespace jitquant
