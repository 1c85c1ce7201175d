// By a fraction, float's kernels for nearest upsampling pick different neighbours at some sizes. Which kernel
// runs depends on the rank and the memory order of the input, so a rewrite must keep both.
#pragma once

#include "ir/graph.h"

namespace jitquant {

bool mayUpsampleNearestByFraction(Node* node);

}  // namespace jitquant
