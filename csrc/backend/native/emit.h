// The last stage of the native backend: each native op becomes a `jitquant::` call. No other file knows the
// order of a call's arguments.
#pragma once

#include "backend/native/graph/graph.h"

namespace jitquant::native {

// The weights must be packed. Each layer's report gets the kernel that runs it.
void emitCalls(NativeGraph& graph);

}  // namespace jitquant::native
