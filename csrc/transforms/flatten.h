// Turns each method into one graph without calls, whose nodes know their module paths.
//
// Branches that the module's attributes decide are resolved, as in eval mode. A call on a submodule
// that is chosen at run time becomes a branch over the candidates. `program.state` is filled in.
#pragma once

#include "ir/program.h"

namespace jitquant {

constexpr size_t kMaxInlinedNodes = 2'000'000;

// How many nodes the graph has once its calls are inlined.
size_t inlinedSize(Graph& graph);

void flatten(Program& program, Warnings& warnings);

// Resolves what has become static since flatten, such as branches in an inlined snippet.
void simplify(Program& program);

}  // namespace jitquant
