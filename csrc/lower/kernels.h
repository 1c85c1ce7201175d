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
  std::string packing = {};  // calls share their packed weight only if this is equal too
};

// `node` has rounded weights, and its input is float or the end of a dynamic triple.
Lowered lowerDynamic(Builder& builder, Node* node, StaticValues& statics);
Lowered lowerTable(Builder& builder, Node* node, StaticValues& statics);

Lowered lowerWeighted(Builder& builder, Node* node, const StaticCall& call, StaticValues& statics);
Lowered lowerObserved(Builder& builder, Node* node, const StaticCall& call, StaticValues& statics);

// Runs a linear kernel on an input of any rank.
Value* runLinear(Builder& builder, Value* input, const std::function<Value*(Value*)>& kernel);

// Packed weights keep the bias tensor that they are given, which must not be the float module's.
Value* ownCopy(Builder& builder, Value* bias, StaticValues& statics);

// `bias` may be null or None.
Value* biasOrZeros(Builder& builder, Value* bias, Value* weight, StaticValues& statics);

TypePtr packedType(const std::string& name);

}  // namespace jitquant
