// The fused kernel never holds the scores of attention, but a model may read their sizes, and may reshape
// their batch dimensions between two steps:
//
//   (scores.view(b, windows, heads, n, n) + mask).view(-1, heads, n, n).softmax(-1) @ v
//
// A stand-in of the same sizes, all of whose strides are 0, goes through those steps in their place. The op
// runs with the batch dimensions of the step that has the most, since splitting a dimension never copies.
#pragma once

#include "backend/native/graph/graph.h"
#include "transforms/speed/attention_pattern.h"

namespace jitquant::native {

class ScoreShapes {
 public:
  // Inserts the stand-ins, if any are needed, and points the readers of sizes at them. `query` and `key` are
  // those before any scaling, which would else run just for its sizes. `keyDim` counts the keys.
  ScoreShapes(const AttentionPattern& pattern, Value* query, Value* key, int64_t keyDim, NativeGraph& graph);

  // A query, key or value that `step` reads, with the op's batch dimensions.
  Value* regroupMatrices(Value* matrices, Node* step, Builder& builder) const;
  // The same for a mask or a bias.
  Value* regroupTerm(Value* term, Node* step, Builder& builder) const;
  // The op's result, with the batch dimensions that the last step gives it.
  Value* restore(Value* result, Builder& builder) const;

 private:
  struct Stage {
    Value* standIn;
    int64_t regroupings;  // before it
  };

  const Stage* otherStageOf(Node* step) const;

  std::unordered_map<Node*, Stage> stages_;  // after each step
  Stage widest_{};
  Node* last_;
};

}  // namespace jitquant::native
