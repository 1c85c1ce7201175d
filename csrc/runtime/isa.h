// The ISAs that this library has kernels for, and the choice among them.
#pragma once

#include <string_view>
#include <vector>

#include "runtime/kernels.h"

namespace jitquant::runtime {

struct Isa {
  std::string_view name;
  const Kernels* kernels;
  // Whether this CPU and system can run the kernels. It is asked only of an ISA that would be chosen, since
  // it may ask the system for a permission.
  bool (*isUsable)();
};

// Whether both give the same bits for one small GEMM. AMX is chosen only if it agrees with VNNI, since a
// virtual machine can offer it without saving or emulating its state rightly.
bool agreeOnOneGemm(const Kernels& first, const Kernels& second);

// From the slowest to the fastest.
std::vector<Isa> allIsas();

// The fastest of `isas` that is usable and is not past the one named `cap`, if that is not empty.
Isa chooseIsa(const std::vector<Isa>& isas, std::string_view cap);

// The choice for this process, capped by JITQUANT_ISA.
const Isa& activeIsa();

}  // namespace jitquant::runtime
