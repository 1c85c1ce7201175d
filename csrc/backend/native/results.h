// Native ops may lay their results out otherwise than torch's did. These keep that from the model's other
// code and from its caller.
#pragma once

#include "backend/native/graph/graph.h"

namespace jitquant::native {

// A returned tensor whose strides may follow from such a result becomes contiguous.
void protectResults(NativeGraph& graph);

// A `view` becomes a `reshape`, which copies if it must.
void protectViews(NativeGraph& graph);

}  // namespace jitquant::native
