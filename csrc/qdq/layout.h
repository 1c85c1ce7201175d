// int8 kernels return channels-last memory, where float ones return contiguous memory.
#pragma once

#include "ir/aliasing.h"

namespace jitquant {

//   view(y)      becomes      view(contiguous(y))
//
// If code can tell a view from a copy, or reads strides, each dequantized tensor is made contiguous.
void keepViewsWorking(Graph& graph, const Aliasing& aliasing);

// So that the caller can take views of them too.
void makeResultsContiguous(Graph& graph);

}  // namespace jitquant
