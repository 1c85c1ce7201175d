// Batch norms that are a fixed affine map of channels.
#pragma once

#include "analysis/static_values.h"

namespace jitquant {

// The number of channels, if the node is a batch norm with a fixed scale and shift for each.
std::optional<int64_t> fixedChannels(Node* norm, StaticValues& statics);

}  // namespace jitquant
