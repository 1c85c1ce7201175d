// One method on its way to the runtime's ops, with the facts that each pass needs and keeps true.
#pragma once

#include "backend/native/calls.h"
#include "layers/placement.h"
#include "ops/shapes.h"

namespace jitquant {

struct NativeGraph {
  NativeGraph(Graph& graph, const std::vector<PlacedOp>& placed, StaticValues& statics);

  // Points the readers of `old` at `value`, and removes the node that made it if nothing else needs that.
  void replace(Value* old, Value* value);

  void remove(Node* node);

  // Whether `reader` may read the value in place of `earlier`, which reads it now.
  bool staysUntil(Value* value, Node* earlier, Node* reader) const;

  // The number that a value is at every call.
  std::optional<double> number(Value* value) const {
    return statics.isLate(value) ? std::nullopt : statics.number(value);
  }

  // The length of a static float32 vector.
  std::optional<int64_t> vectorWidth(Value* value) const;

  // The layer at `node`, if there is one, is now part of `call`.
  void noteTakenIn(Node* node, Node* call);
  void passTakenIn(Node* from, Node* to);

  // A layer whose result nothing reads goes too, and is declined.
  void removeDeadCode();

  // Calls may lay their results out otherwise than the float ops did, so views become reshapes.
  void protectViews();

  Graph& graph;
  StaticValues& statics;
  Aliasing aliasing;
  Shapes shapes;
  bool seesLayout;  // the code reads strides, or writes through what may or may not be a view

  std::unordered_map<Node*, const PlacedOp*> records;  // of the layers that are not lowered yet
  std::unordered_map<Node*, at::Tensor> outputRanges;  // of calls, before their epilogues
  std::unordered_multimap<Node*, Layer*> takenIn;      // by call
};

}  // namespace jitquant
