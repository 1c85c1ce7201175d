// The native backend's compiler: import, simplify, fuse, layouts, quantize edges, pack, emit.
#pragma once

#include "backend/backend.h"

namespace jitquant::native {

// Lowers each method that has a quantized layer.
void compile(const LoweringJob& job, bool cacheInPlace);

}  // namespace jitquant::native
