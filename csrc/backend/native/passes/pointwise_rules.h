// The one table of torch's pointwise ops: how each is written as instructions of a runtime::Program.
#pragma once

#include <functional>

#include "backend/native/graph/graph.h"

namespace jitquant::native {

// An instruction of a program that is being written. The rules are formulas of these.
struct Term {
  runtime::Program* program;
  int64_t position;
};

// What a rule reads of its node.
struct RuleInputs {
  Term operator[](size_t input) const { return termOf(node->input(input)); }
  double number(size_t input) const { return *graph.number(node->input(input)); }
  bool isGiven(size_t input) const { return !node->input(input)->mustBeNone(); }

  Node* node;
  NativeGraph& graph;
  std::function<Term(Value*)> termOf;
};

struct PointwiseRule {
  // A letter for each input. v: a tensor or a scalar; o: the same, or None; c: a condition; b: a bool tensor;
  // n: a constant number; s: a constant string; f: the dtype float32; -: anything.
  std::string_view signature;
  Term (*write)(const RuleInputs&);
  bool givesBool = false;
};

// Null unless the node, or its functional twin, has a rule for its number of inputs.
const PointwiseRule* pointwiseRuleOf(Node* node);

}  // namespace jitquant::native
