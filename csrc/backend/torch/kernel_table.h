// The kernel of each layer in the op table.
#pragma once

#include "ops/table.h"

namespace jitquant {

// In `arguments`, beside positions of the float op's inputs.
constexpr int kOutputScale = -1, kOutputZeroPoint = -2;

struct Kernel {
  std::string_view name;
  std::vector<int> arguments = {};  // of a kernel without a weight
  bool denseInput = false;          // it is right on contiguous memory only
};

const Kernel& kernelOf(const Op& op);

}  // namespace jitquant
