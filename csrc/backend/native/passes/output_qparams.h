// What an op's result shows by itself, for an int8 edge whose readers ask for no qparams.
#pragma once

#include "backend/native/graph/graph.h"

namespace jitquant::native {

// [2, channels], from the calibrated range of a layer's result and its activation. Undefined if there is no
// such range.
at::Tensor calibratedOutputQParams(const GemmOp& op);

}  // namespace jitquant::native
