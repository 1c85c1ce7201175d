// Ways around faults that torch's finalize has once an op reads a quantized tensor.
#pragma once

#include "analysis/aliasing.h"
#include "analysis/static_values.h"

namespace jitquant {

// It puts a fused op right after its last input, even outside its branch or before a list is filled.
// F.interpolate has a branch for each rank, of which all but one would then fail.
bool mustStayInPlace(Node* node, const Aliasing& aliasing);

// Returns the node that stands in the op's place.
Node* avoidFaultyScalarKernels(Node* node, Value* quantized, StaticValues& statics);

// Puts OneDnnDetours around each convolution that will become a kernel. The result is no longer one that
// compat's passes can read, so this comes last.
void avoidFaultyConvKernels(Graph& graph, at::QEngine engine, StaticValues& statics);

}  // namespace jitquant
