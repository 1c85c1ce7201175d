// Takes a module that torch's prepare_jit made into our own pipeline. It comes with no plan, so here alone
// the decisions are read from the Q/DQ nodes.
#pragma once

#include "backend/torch/torch_backend.h"

namespace jitquant {

// A copy in eval mode, whose forward has repaired pairs where the observers stood.
Module withPairsForObservers(const Module& prepared, QuantType type, const TorchBackend& backend,
                             Warnings& warnings);

// For the flat program of that copy: propagates, finds the layers, and gives each a record or a reason.
Placement adoptPairs(Program& program, Layers& layers, const TorchBackend& backend, StaticValues& statics);

}  // namespace jitquant
