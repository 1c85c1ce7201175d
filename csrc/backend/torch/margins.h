// Pads quantized inputs of convolutions, and crops their results.
#pragma once

#include "ir/builder.h"

namespace jitquant {

// Pads with the zero point. `amounts` are those of constant_pad_nd.
Value* insertQuantizedPad(Builder& builder, Value* quantized, const Operand& amounts);

// Keeps the outputs along `dim` that `input` has by itself. `slack` is its total padding less the window's
// span.
Value* insertCrop(Builder& builder, Value* result, Value* input, int64_t dim, int64_t slack, int64_t stride);

}  // namespace jitquant
