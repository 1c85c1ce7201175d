// A kernel without a weight that is wrong on some inputs runs in a branch, with the float op beside it.
//
//   kernel(q)      becomes      kernel(q) if it suits q else quantize(op(dequantize(q)))
#pragma once

#include "ir/builder.h"
#include "layers/placement.h"

namespace jitquant {

// `inputs` are the op's int8 operands. The output's qparams are those of the first, unless the op is a layer.
Value* withFloatFallback(Builder& builder, const PlacedOp& op, const std::vector<Value*>& inputs,
                         StaticValues& statics, const Builder::Arm& kernel);

}  // namespace jitquant
