// For each variable that only one arm of an `if` defines, torch.jit.load keeps a copy of the whole source
// file. One long method with many branches would so take quadratic memory to load.
//
//   y = if c: ... else: ...      becomes      y = branch_0(c, x, w)
//
// Each such function is saved in a file of its own, equal ones once. The executor inlines them again.
#pragma once

#include "ir/graph.h"

namespace jitquant {

// Whether the type is or holds a class or function that is written in TorchScript.
bool isScriptClass(const TypePtr& type);

// Leaves graphs alone that load cheaply as they are. The functions belong to `unit`.
void outlineBranches(const std::vector<Graph*>& graphs, torch::jit::CompilationUnit& unit);

}  // namespace jitquant
