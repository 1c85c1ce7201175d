// Finds attention that a model spells out, for both backends:
//
//   softmax(masked(query @ transposedKey * scale), dim).to(float32) @ value
#pragma once

#include "analysis/static_values.h"

namespace jitquant {

struct AttentionPattern {
  std::vector<Node*> steps;          // from the last matmul back to the first
  std::vector<Node*> scalings = {};  // the steps that multiply or divide the scores by a scalar
  Node* softmax = nullptr;
  bool casts = false;  // the weights are cast to float32, so the scores may have another dtype
  Value* mask = nullptr;
  std::optional<double> fill = {};  // if the mask replaces scores by this; else it is added
  Reason obstacle = {};             // why the steps cannot become one call, on any backend

  Value* query() const { return steps.back()->input(0); }
  Value* transposedKey() const { return steps.back()->input(1); }
  Value* value() const { return steps.front()->input(1); }
};

// Empty unless `last` is the matmul that ends such a formula. The graph is not changed.
std::optional<AttentionPattern> matchAttention(Node* last, StaticValues& statics);

}  // namespace jitquant
