// What an op's result shows by itself, for an int8 edge whose readers ask for no qparams.
#pragma once

#include "backend/native/graph/graph.h"

namespace jitquant::native {

// [2, channels], from the calibrated range of the layers that make the op's values, and their activations.
// Undefined if there is no such range.
at::Tensor calibratedOutputQParams(const EpilogueOp& op, NativeGraph& graph);

}  // namespace jitquant::native
