// Moves what the device computes once, qparams and packed weights, out of a lowered graph.
//
//   quantized_m:  kernel(x, prepack(w))      becomes      quantize_m:   self.holder.v = prepack(w)
//                                                         quantized_m:  kernel(x, self.holder.v)
#pragma once

#include "ir/builder.h"
#include "ir/program.h"

namespace jitquant {

// The program has one method, which is lowered; `once` builds in quantize_m. `holder` is the root's attribute
// `name`.
void hoistDeferred(const Program& program, Builder& once, Module& holder, const std::string& name);

// The storages of the attributes that a flat graph reads.
std::set<const void*> storageReadBy(Graph& graph, const Module& root);

}  // namespace jitquant
