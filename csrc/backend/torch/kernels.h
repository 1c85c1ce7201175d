// Writes the call of one kernel, in front of the float op that it replaces.
#pragma once

#include "backend/torch/batch.h"
#include "layers/placement.h"

namespace jitquant {

// qnnpack keeps a packed weight's requantization until the input scale changes. So two calls with one
// input scale and two output scales need a packing each.
class Packings {
 public:
  // Calls of a static layer share their packed weight only if this is equal too.
  std::string variantFor(const PlacedOp& op, Value* outputScale, StaticValues& statics);

 private:
  std::map<std::pair<size_t, float>, size_t> outputs_;
};

struct LoweringContext {
  StaticValues& statics;
  Packings& packings;   // of the whole program
  BatchChecks& checks;  // of this graph
  at::QEngine engine;
};

struct Lowered {
  std::string kernel;
  std::vector<Value*> outputs;
};

// What a static kernel is told of its output, as values that are in scope at the call.
struct StaticCall {
  Value* scale;
  Value* zeroPoint;
  bool relu;
};

Lowered lowerDynamic(Builder& builder, const PlacedOp& op, const LoweringContext& context);
Lowered lowerTable(Builder& builder, const PlacedOp& op, StaticValues& statics);
Lowered lowerWeighted(Builder& builder, const PlacedOp& op, const StaticCall& call,
                      const LoweringContext& context);
Lowered lowerObserved(Builder& builder, const PlacedOp& op, const StaticCall& call, StaticValues& statics);

// Runs the kernel of a linear layer on an input of any rank.
Value* runLinear(Builder& builder, const PlacedOp& op, const LoweringContext& context,
                 const std::function<Value*(Value*)>& kernel);

TypePtr packedType(const std::string& name);

}  // namespace jitquant
