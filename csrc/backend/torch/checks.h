// Some kernels do not check their input. Given a shape that float refuses they return numbers, and qnnpack's
// also spoil their packed weight or the heap. These checks stand before them, and raise a RuntimeError.
#pragma once

#include "ir/builder.h"
#include "ops/conv.h"

namespace jitquant {

// Of the last dimension. No check is made if the ops before the tensor show it.
void requireWidth(Builder& builder, Value* tensor, int64_t width, StaticValues& statics);

void requireRank(Builder& builder, Value* tensor, int64_t rank);

// The state of a recurrent cell has a row for each row of its input.
void requireStateOfCell(Builder& builder, Value* input, Value* state, int64_t width);

// `batch` has the convolution's channels, and is large enough for one output.
void requireFit(Builder& builder, Value* batch, const Conv& conv);

// The bags start at the first index, and end within the indices.
void requireOffsets(Builder& builder, Value* indices, Value* offsets);

}  // namespace jitquant
