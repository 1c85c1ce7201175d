// Arithmetic on sizes. The kernels use it too, so it is always inlined: of a function that is compiled for
// several ISAs under one name, the linker would keep any one copy.
#pragma once

#include <cstdint>

namespace jitquant::runtime {

[[gnu::always_inline]] constexpr int64_t ceilDiv(int64_t whole, int64_t part) {
  return (whole + part - 1) / part;
}

[[gnu::always_inline]] constexpr int64_t roundUp(int64_t whole, int64_t part) {
  return ceilDiv(whole, part) * part;
}

}  // namespace jitquant::runtime
