// Float ops take an input without a batch dimension, and the int8 kernels do not.
#pragma once

#include "ir/builder.h"

namespace jitquant {

// Runs `kernel` on `input`, with a leading dimension added and removed if it has fewer than `rank`.
Value* withBatchDimension(Builder& builder, Value* input, int64_t rank,
                          const std::function<Value*(Value*)>& kernel);

// The kernel's own result, if `value` is what `withBatchDimension` made of it and nothing else reads it.
Value* beforeBatchRemoval(Value* value);

// Between two such kernels in a row, the dimension stays.
void keepBatchDimensions(Graph& graph);

}  // namespace jitquant
