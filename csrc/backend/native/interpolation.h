// A scripted F.interpolate picks its op by the rank of its input, and a convolution's result can have either
// of two.
//
//   if y.dim() == 3: upsample_1d(y, ...) elif y.dim() == 4: upsample_2d(y, ...) else: ...
//
// becomes that op for a batch. The runtime's op knows what the others do without one.
#pragma once

#include "backend/native/native_graph.h"

namespace jitquant {

// Returns the call, if the branch is such a choice. What is left of the branch only raises.
Node* callInterpolation(Node* branch, NativeGraph& native);

}  // namespace jitquant
