// The tensors whose strides a method can observe: through `stride` or `as_strided`, or by writing through a
// `reshape`, which is a view or a copy depending on them. A rewrite must not change the layout of those.
#pragma once

#include "analysis/aliasing.h"
#include "analysis/static_values.h"

namespace jitquant::native {

// By Value::unique(). Strides pass from the inputs of a node to its outputs, unless the op table or
// `setsOwnLayout` says that they do not.
std::unordered_set<size_t> findObservedLayouts(Graph& graph, const Aliasing& aliasing, StaticValues& statics,
                                               const std::function<bool(Node*)>& setsOwnLayout);

}  // namespace jitquant::native
