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
// of one of the attributes at the paths in `kept` would. Tensors that are made from less than they hold, such
// as a bias that is gathered from a small table, may add `spareBytes` to the file in all; the smallest go
// first.
void foldConstants(Program& program, const std::vector<std::string>& kept, size_t spareBytes = 0);

}  // namespace jitquant
