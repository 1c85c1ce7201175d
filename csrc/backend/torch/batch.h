// Float ops take an input without a batch dimension, and the int8 kernels do not.
#pragma once

#include "ir/builder.h"

namespace jitquant {

// The branches of one graph that add and remove that dimension, or otherwise adapt a kernel's input
// and its result.
class BatchChecks {
 public:
  // Runs `kernel` on `input`, with a leading dimension added and removed if it has one less than `rank`.
  Value* around(Builder& builder, Value* input, int64_t rank, const std::function<Value*(Value*)>& kernel);

  // Gives the result of a linear kernel the leading dimensions of its input, which oneDNN merges if it is
  // empty.
  Value* keepLeadingDims(Builder& builder, Value* result, Value* input);

  // Where `isSmall` holds, `kernel` runs between `enlarge` and `crop`.
  using Step = std::function<Value*(Builder&, Value*)>;
  Value* aroundIfSmall(Builder& builder, Value* input, Value* isSmall, const Step& enlarge,
                       const std::function<Value*(Value*)>& kernel, const Step& crop);

  // What went into the checks that made `value`; or `value` itself, if no check before a kernel made it.
  Value* beforeAdding(Value* value) const;

  // The kernel's own result, if `value` is what checks made of it and nothing else reads it.
  Value* beforeRemoval(Value* value) const;

  // Between two such kernels in a row, the dimension stays.
  void dropBetweenKernels(Graph& graph) const;

 private:
  struct Check {
    enum class Action { Adds, Removes, Reshapes, Enlarges, Crops } action;
    int64_t rank;
  };

  const Check* checkThatMade(const Value* value, Check::Action action) const;

  std::unordered_map<size_t, Check> byResult_;
};

}  // namespace jitquant
