// What holds of a native graph. As in quant/verify.h, the checks run only if JITQUANT_VERIFY is set.
#pragma once

#include "backend/native/graph/graph.h"

namespace jitquant::native {

// After import and after each pass: each op has its operands, each quantized layer has one op in its format,
// and only native ops read a uint8 tensor, with the qparams that it was written with.
void verifyGraph(NativeGraph& graph, const std::string& after);

// After emission: no placeholder is left, each call has its schema, and no op makes a quantized tensor.
void verifyEmitted(Graph& script);

}  // namespace jitquant::native
