// Replaces static values by constants.
#pragma once

#include "analysis/static_values.h"

namespace jitquant {

class Folder {
 public:
  explicit Folder(StaticValues& statics) : statics_(statics) {}

  // Returns the constant that took the value's place, or null. Equal computations share one tensor.
  Value* fold(Value* value);

 private:
  StaticValues& statics_;
  std::unordered_map<size_t, IValue> results_;
};

// Folds all that can be, except tensors that a method returns or that would make the file larger, as a copy
// of one of the attributes at the paths in `kept` would.
void foldConstants(Program& program, const std::vector<std::string>& kept);

}  // namespace jitquant
