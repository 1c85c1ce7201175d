// Replaces the placed ops of a graph by torch's kernels.
//
//   quantize(relu(conv(dequantize(q), pair(w))))      becomes      conv_relu(q, prepack(quantize(w)))
#pragma once

#include "backend/torch/kernels.h"

namespace jitquant {

void lowerGraph(Graph& graph, const std::vector<PlacedOp>& placed, const LoweringContext& context);

}  // namespace jitquant
