// Some models return derivatives, such as the forces of an interatomic potential. No int8 kernel has one.
#pragma once

#include "analysis/aliasing.h"

namespace jitquant {

// The nodes that may have a part in what autograd.grad or backward differentiates.
std::unordered_set<Node*> differentiatedNodes(Graph& graph, const Aliasing& aliasing);

}  // namespace jitquant
