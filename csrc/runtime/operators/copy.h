// Copies between layouts and dtypes.
#pragma once

#include "runtime/operators/context.h"

namespace jitquant::runtime {

// `from` broadcasts to `to`, which has the same dtype or Float. Both can have any strides.
void copyElements(const Tensor& from, const Tensor& to);

// Which other dtypes an operand may have. They are converted to Float.
enum class Accepts {
  Autocast,  // Half and BFloat16
  Promoted,  // all that torch promotes to Float beside a Float tensor: also ints, bools and any scalar
};

// The tensor itself, or a copy.
Tensor asFloats(Context& context, const Tensor& tensor, const char* role,
                Accepts accepts = Accepts::Autocast);

// The tensor itself, or a contiguous copy.
Tensor asContiguous(Context& context, const Tensor& tensor);

inline const float* contiguousFloats(Context& context, const Tensor& tensor, const char* role) {
  return asContiguous(context, asFloats(context, tensor, role)).as<const float>();
}

}  // namespace jitquant::runtime
