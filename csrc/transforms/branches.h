// Lets a value that is known only at run time pick between a layer's int8 and float forms.
//
//   y = layer(x)      becomes      y = layer(x) if condition else float_copy(x)
#pragma once

#include "ir/builder.h"
#include "layers/layer.h"

namespace jitquant {

// Returns the float copy, and points `layer` at the other one. If there is a `compare`, the int8 arm
// also runs the layer in float, and passes it both first outputs.
Node* branchOn(Value* condition, Layer& layer, StaticValues& statics,
               const std::function<void(Builder&, Value* exact, Value* rounded)>& compare = {});

}  // namespace jitquant
