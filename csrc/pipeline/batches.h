// What `auto` needs to know if the inputs come in batches, whose rows must not affect each other.
#pragma once

#include "backend/backend.h"

namespace jitquant {

// The names of the linear layers of a calibrated module that would be slower than float as `per_row`.
std::vector<std::string> tooSmallForPerRow(const Module& prepared, const Backend& backend);

}  // namespace jitquant
