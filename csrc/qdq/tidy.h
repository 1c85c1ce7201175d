// The sub-passes that follow the insertion of Q/DQ pairs into a torch-prepared module, in their order.
#pragma once

#include "qdq/propagate.h"

namespace jitquant {

void inlineAndFold(std::shared_ptr<Graph> graph);

// Brings the inlined graph of a method of `module` into the form that fuses.
void tidy(const Module& module, const Method& method, QuantType type, Target target, bool debug,
          Warnings& warnings);

}  // namespace jitquant
