// int8 kernels return NHWC memory, where float ones return contiguous memory.
#pragma once

#include "analysis/aliasing.h"

namespace jitquant {

// Whether the op's kernel would scramble `quantized` unless it is made contiguous.
bool misreadsLayout(Node* op, Value* quantized, at::QEngine engine);

//   view(y)      becomes      view(contiguous(y))
// and likewise upsampling whose result could depend on the layout, and pixel_unshuffle, which refuses some.
void protectViews(Graph& graph, const Aliasing& aliasing);

// If a kernel changes the layout: protects views, and if code sees it, makes each dequantized tensor
// contiguous.
void keepViewsWorking(Graph& graph, const Aliasing& aliasing);

// Whether the op will be a kernel that returns NHWC memory.
bool changesLayout(Node* node);

// So that the caller can take views of them too: each result whose layout may follow that of one of the
// `sources` becomes contiguous.
void makeResultsContiguous(Graph& graph, const std::function<bool(Node*)>& sources);

}  // namespace jitquant
