// What happens when the library is loaded, and its one exported function.
#include <jitquant/runtime.h>

#include <cstdio>

#include "runtime/binding/binding.h"

namespace jitquant::runtime {
namespace {

// An exception here would end the process, and a host that only loads the library can be told in no other way
// than on stderr.
std::string registerIfTorchFits() {
  const std::string reason = whyTorchDoesNotFit();
  if (reason.empty()) {
    registerOps();
  } else {
    std::fprintf(stderr, "%s\n", reason.c_str());
  }
  return reason;
}

const std::string refusal = registerIfTorchFits();

}  // namespace
}  // namespace jitquant::runtime

const char* jitquant_runtime_init() {
  using jitquant::runtime::refusal;
  return refusal.empty() ? nullptr : refusal.c_str();
}
