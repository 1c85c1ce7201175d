// Builds a new module around the graphs of a program, which it takes over.
#pragma once

#include "ir/program.h"

namespace jitquant {

struct AssembleOptions {
  // Keep every submodule and attribute, not only what the graphs use.
  bool keepTree = false;
  // Dotted paths of attributes to keep although no graph uses them.
  std::vector<std::string> extraAttributes = {};
  // Keep the constants of every class too.
  bool keepConstants = false;
  // Share the tensors that no method changes with the source. For results that stay internal.
  bool shareTensors = false;
  // Attributes to give another value than the one they have now.
  std::map<Slot, IValue> overrides = {};
};

// Attributes and methods keep their paths. The result is in eval mode.
Module assemble(Program& program, const AssembleOptions& options);

// A module in the compilation unit of `owner`, with no attribute but `training`.
Module newModule(const Module& owner, const std::string& typeName);

}  // namespace jitquant
