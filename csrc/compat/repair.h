// An observer returns the very tensor it was given, but a Q/DQ pair makes a copy, and torch's prepare_jit
// observes some values that no kernel takes. These passes take out the pairs that are wrong or useless.
#pragma once

#include "analysis/aliasing.h"
#include "analysis/static_values.h"

namespace jitquant {

// Afterwards a triple stands only before an op with a dynamic kernel.
void dropUnusedTriples(Graph& graph);

// Afterwards no pair stands between a tensor and a change to it. `aliasing` must see through pairs.
void dropPairsAroundWrites(Graph& graph, const Aliasing& aliasing);

struct KernelFit {
  at::QEngine engine;
  bool reachesAnyKernel;  // weights are packed as they are, with no detour around the faulty kernels
};

// Afterwards a weight is rounded only if a kernel can take it.
void dropUnusableWeightPairs(Graph& graph, StaticValues& statics, QuantType type, const KernelFit& fit);

// Warns if a kernel that is left is right only under some engines. A file does not record its own.
void warnOfEngineBoundKernels(Graph& graph, StaticValues& statics, Warnings& warnings);

}  // namespace jitquant
