// The sub-passes that follow the insertion of Q/DQ pairs into a torch-prepared module, in their order.
#pragma once

#include "compat/propagate.h"
#include "compat/repair.h"

namespace jitquant {

BareStatements inlineAndFold(std::shared_ptr<Graph> graph);

// Afterwards each pair in the inlined method of `module` is right, and serves one user.
void repairAndReplicate(const Module& module, const Method& method, QuantType type, const KernelFit& fit);

// The same, and then all else that torch's finalize counts on.
void makeFusible(const Module& module, const Method& method, const BareStatements& bare, QuantType type,
                 bool debug, Warnings& warnings);

}  // namespace jitquant
