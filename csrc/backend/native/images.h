// Pools, upsampling and concatenation as calls, where they read the results of calls.
#pragma once

#include "backend/native/native_graph.h"

namespace jitquant {

// Replaces the node, and returns the call; null if it is no such op, or has arguments that the kernel lacks.
Node* callImageOp(Node* node, NativeGraph& native);

}  // namespace jitquant
