#pragma once

#include <sstream>
#include <stdexcept>

namespace jitquant::runtime {

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

template <typename... Parts>
void check(bool holds, const Parts&... parts) {
  if (!holds) refuse(parts...);
}

}  // namespace jitquant::runtime
