#include "ops/bias.h"

#include "ops/guards.h"

namespace jitquant {

Value* ownCopy(Builder& builder, Value* bias, StaticValues& statics) {
  if (isNone(bias, statics)) return bias;
  return builder.script("def f(bias: Tensor):\n    return bias.detach().clone()", {builder.unwrap(bias)});
}

Value* biasOrZeros(Builder& builder, Value* bias, Value* weight, StaticValues& statics) {
  if (!isNone(bias, statics)) return ownCopy(builder, bias, statics);
  return builder.script("def f(weight: Tensor):\n    return weight.new_zeros([weight.size(0)])", {weight});
}

}  // namespace jitquant
