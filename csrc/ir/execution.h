// A function keeps the graph that it first ran. If optimization was off then, that graph still has its
// calls, and Inline, and so any export to the lite interpreter, trips over it from then on.
#pragma once

#include "ir/graph.h"

namespace jitquant {

// Inlines every call, whatever the callees have kept.
void inlineAll(Graph& graph);

// Makes the function keep an inlined graph, so that running it runs no other function.
void keepInlined(torch::jit::Function& function);

// The methods of a flat module of ours then run with no profiling and no fusion, which cost more than a
// few calls save.
void runPlainly(const Module& module);

}  // namespace jitquant
