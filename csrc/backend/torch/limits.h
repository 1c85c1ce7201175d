// The arguments that torch's kernels refuse, or get wrong.
#pragma once

#include "analysis/static_values.h"
#include "layers/formats.h"

namespace jitquant {

// The op must have passed its guard in the op table.
Reason exceedsKernelLimits(Node* node, const Format& format, at::QEngine engine, StaticValues& statics);

// Why some engine would get this pool wrong, or why that cannot be ruled out.
Reason whyPoolIsNotPortable(Node* pool, StaticValues& statics);

// qnnpack wants both bounds.
bool isOpenClamp(Node* node, StaticValues& statics);

// Whether the op's in-place twin takes a quantized tensor.
bool hasInPlaceKernel(Node* node);

}  // namespace jitquant
