// The bias of a layer, in the forms that packing and merging need.
#pragma once

#include "analysis/static_values.h"
#include "ir/builder.h"

namespace jitquant {

// Packed weights keep the bias tensor that they are given, which must not be the float module's.
Value* ownCopy(Builder& builder, Value* bias, StaticValues& statics);

// `bias` may be null or None.
Value* biasOrZeros(Builder& builder, Value* bias, Value* weight, StaticValues& statics);

}  // namespace jitquant
