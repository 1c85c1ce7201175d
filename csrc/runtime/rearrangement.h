// The steps of the op `rearrange`. Their numbers are a stored format; see docs/native-format.md.
#pragma once

#include <cstdint>

namespace jitquant::runtime {

enum class Rearrangement : int64_t { Reshape, Permute, Transpose, Flatten, Unflatten, Roll };

}  // namespace jitquant::runtime
