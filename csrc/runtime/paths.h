// The instruction sets that this library has kernels for, and the choice among them.
#pragma once

#include <string_view>
#include <vector>

#include "runtime/jobs.h"

namespace jitquant::runtime {

struct Path {
  std::string_view name;
  const Kernels* kernels;
  bool runsHere;
};

// From the slowest to the fastest.
std::vector<Path> allPaths();

// The fastest of `paths` that runs here and is not past the one named `cap`, if that is not empty.
Path choosePath(const std::vector<Path>& paths, std::string_view cap);

// The choice for this process, capped by JITQUANT_ISA.
const Path& activePath();

}  // namespace jitquant::runtime
