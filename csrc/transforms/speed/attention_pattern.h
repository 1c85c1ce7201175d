// Finds attention that a model spells out, for both backends:
//
//   softmax(masked((query @ transposedKey + bias) * scale + bias), dim).to(float32) @ value
#pragma once

#include <span>

#include "analysis/static_values.h"
#include "ir/builder.h"
#include "ops/shapes.h"

namespace jitquant {

struct AttentionPattern {
  struct Bias {
    Value* tensor;
    Node* step;
    size_t laterScalings;  // how many of `scalings`, from the first, apply to it too
  };

  std::vector<Node*> steps;          // from the last matmul back to the first
  std::vector<Node*> scalings = {};  // the steps that multiply or divide the scores by a scalar
  std::vector<Bias> biases = {};     // other than the mask
  // The steps that reshape only the batch dimensions of the scores, as for a mask for each window.
  std::vector<Node*> regroupings = {};
  Node *softmax = nullptr, *maskStep = nullptr;
  bool casts = false;  // the weights are cast to float32, so the scores may have another dtype
  Value* mask = nullptr;
  std::optional<double> fill = {};  // if the mask replaces scores by this; else it is added
  Reason obstacle = {};             // why the steps cannot become one call, on any backend

  Value* query() const { return steps.back()->input(0); }
  Value* transposedKey() const { return steps.back()->input(1); }
  Value* value() const { return steps.front()->input(1); }
};

// Empty unless `last` is the matmul that ends such a formula. The graph is not changed. Only with `shapes`
// may a scale be a tensor without dimensions, may scores be regrouped, and may other code read their sizes.
std::optional<AttentionPattern> matchAttention(Node* last, StaticValues& statics, Shapes* shapes = nullptr);

// Whether the node multiplies or divides a tensor by a scalar.
bool isScaling(Node* node, StaticValues& statics, Shapes* shapes);

// The factor by which the scalings multiply together.
Value* insertScale(Builder& builder, std::span<Node* const> scalings, StaticValues& statics);

// The most queries and keys, of each at least, that calibration has shown a softmax or a fused attention. 0
// if the node is not marked.
void markAttentionLength(Node* node, int64_t length);
int64_t calibratedAttentionLength(const Node* node);

}  // namespace jitquant
