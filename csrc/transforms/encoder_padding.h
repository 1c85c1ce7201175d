// Given a padding mask, nn.TransformerEncoder drops the padded positions into nested tensors, and so gives
// zeros there. No int8 kernel takes nested tensors, so the layers run on the padded batch and the zeros are
// written afterwards.
#pragma once

#include "ir/graph.h"

namespace jitquant {

// For the scripted forward of such an encoder, a copy that writes the zeros although its fast path is off.
// Any other graph is returned as it is.
std::shared_ptr<Graph> withPaddingMadePlain(const std::shared_ptr<Graph>& graph);

// For a traced or frozen encoder, whose fast path is fixed: each nested tensor becomes the padded batch, and
// the fused layers get its mask. Returns whether there were any.
bool replaceNestedTensors(Graph& graph);

}  // namespace jitquant
