// Moves what the device computes once, qparams and packed weights, out of a lowered graph.
//
//   quantized_m:  kernel(x, prepack(w))      becomes      quantize_m:   self.bookkeeping.v = prepack(w)
//                                                         quantized_m:  kernel(x, self.bookkeeping.v)
#pragma once

#include "ir/builder.h"
#include "ir/program.h"

namespace jitquant {

// The program has one method, which is lowered; `once` builds in quantize_m. `bookkeeping` is the root's
// attribute `name`.
void hoistDeferred(const Program& program, Builder& once, Module& bookkeeping, const std::string& name);

}  // namespace jitquant
