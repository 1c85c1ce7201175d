// Writes the call of one int8 kernel, in front of the float op that it replaces.
#pragma once

#include "ir/builder.h"
#include "ir/static_values.h"

namespace jitquant {

struct Lowered {
  std::string kernel;
  Precision precision;
  std::vector<Value*> outputs;
};

// The quantized operands of a static kernel.
struct StaticCall {
  std::vector<Value*> inputs;  // by the float op's input position; null where it is no activation
  Value* scale;
  Value* zeroPoint;
  bool relu;
};

// `node` has rounded weights, and its input is float or the end of a dynamic triple.
Lowered lowerDynamic(Builder& builder, Node* node);
Lowered lowerTable(Builder& builder, Node* node, StaticValues& statics);

Lowered lowerWeighted(Builder& builder, Node* node, const StaticCall& call, StaticValues& statics);
Lowered lowerObserved(Builder& builder, Node* node, const StaticCall& call, StaticValues& statics);

// Runs `kernel` on `input`, with a leading dimension added and removed if it has fewer than `rank`.
Value* withBatchDimension(Builder& builder, Value* input, int64_t rank, const std::function<Value*(Value*)>& kernel);

TypePtr packedType(const std::string& name);

}  // namespace jitquant
