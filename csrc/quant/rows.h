// Per-token qparams, from a kernel that chooses per-tensor ones at each call.
//
//   linear(x, w, b)      becomes      linear((x - low) / span, w) * span + low * w.sum(1) + b
//
// Every row then fills exactly [0, 1], so the kernel's qparams are the same whatever else is in the batch.
#pragma once

#include "layers/placement.h"

namespace jitquant {

// `weightSums` has the sum of each row of the rounded weight.
void stretchRows(Node* linear, const at::Tensor& weightSums, StaticValues& statics);

}  // namespace jitquant
