// A rewrite may give a tensor other strides than float's. The caller must not be able to tell.
#pragma once

#include "analysis/aliasing.h"

namespace jitquant {

// The first results of the sources, and the values that are computed from them by ops that may keep their
// memory order.
std::vector<Value*> followersOf(Graph& graph, const std::function<bool(Node*)>& sources);

// Makes the tensor contiguous for each use that hands it to the caller or stores it in the module.
void handOutContiguous(Value* value, const Aliasing& aliasing);

}  // namespace jitquant
