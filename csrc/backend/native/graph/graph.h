// One method on its way to the runtime: its TorchScript graph, in which more and more nodes stand for typed
// native ops, and the facts that the passes need and keep true. Any other node stays with torch.
//
//   for (Node* node : allNodes(graph.script)) {
//     if (const auto found = graph.accept(matchRope(node, graph), node, "RoPE")) {
//       RopeOp& rope = graph.insert<RopeOp>(node);
//       ...
//       graph.fuse(node, rope);
//     }
//   }
#pragma once

#include "backend/native/graph/match.h"
#include "backend/native/graph/ops.h"
#include "ir/builder.h"
#include "ops/shapes.h"

namespace jitquant::native {

enum class DType { Unknown, Float32, UInt8 };

// What is proved of a tensor.
struct TensorInfo {
  std::optional<int64_t> rank;
  // The dimensions after the channels. A convolution that may have no batch fixes these but not its rank.
  std::optional<int64_t> spatialDims;
  DType dtype = DType::Unknown;
  std::optional<Layout> layout;
  Value* qparams =
      nullptr;  // [2, channels], if it is uint8. For a view of such a tensor, see channel_views.h.
};

class NativeGraph {
 public:
  // Of `layers`, it looks only at those whose node is in `script`.
  NativeGraph(Graph& script, Layers& layers, StaticValues& statics);

  // Ops.

  // A new op with no operands yet.
  template <typename Op, typename... Arguments>
  Op& insert(Node* before, Arguments... arguments) {
    return static_cast<Op&>(adopt(std::make_unique<Op>(arguments...), before));
  }

  // Null if the node stands for no op of this type.
  template <typename Op = NativeOp>
  Op* opAt(const Node* node) const {
    return dynamic_cast<Op*>(find(node));
  }

  template <typename Op = NativeOp>
  Op* producerOf(const Value* value) const {
    return opAt<Op>(value->node());
  }

  // A snapshot, in program order.
  template <typename Op = NativeOp>
  std::vector<Op*> ops() const {
    std::vector<Op*> found;
    for (Node* node : allNodes(script)) {
      if (Op* op = opAt<Op>(node)) found.push_back(op);
    }
    return found;
  }

  // The port of a native op that this use is; else null.
  Port* portAt(const Use& use) const;

  // Values.

  TensorInfo infoOf(Value* value);
  bool isFloat32(Value* value) { return infoOf(value).dtype == DType::Float32; }
  // A constant dimension of a tensor, counted from its end, so that the last is -1.
  std::optional<int64_t> dimFromEnd(Value* tensor, Value* dim);
  // For a value that a pass has made.
  void noteFloat32(const Value* value) { float32_.insert(value->unique()); }
  // For a value of torch's whose strides a pass has changed.
  void noteChangedLayout(const Value* value) { changedLayouts_.insert(value->unique()); }
  bool hasChangedLayout(const Value* value) const { return changedLayouts_.contains(value->unique()); }
  // The spatial dimensions of a native op's result, if it has any.
  std::optional<int64_t> imageDimsOf(const Value* value) const;
  // The number that a value is at every call.
  std::optional<double> number(Value* value) const;
  // The length of a static float32 vector.
  std::optional<int64_t> vectorWidth(Value* value) const;

  // Unlike `aliasing`, these know that a write which was fused into an op is gone.
  bool isWritten(const Value* value) const {
    return aliasing.isWritten(value) && !fusedWrites_.contains(value->unique());
  }
  bool isNeverWritten(const Value* value) const { return !aliasing.isPinned(value) && !isWritten(value); }
  // Whether `reader` may read the value in place of `earlier`, which reads it now.
  bool isUnchangedBetween(Value* value, Node* earlier, Node* reader) const;
  // See observed_layouts.h. The ops that exist at the first question count as setting their own layout.
  bool isLayoutObserved(const Value* value);

  // Nodes.

  // Whether the model differentiates through the node. No native op has a derivative.
  bool needsGradient(Node* node) const;
  // Whether the nearest layer saw so few elements in calibration that a call costs more than its work.
  bool worksOnSmallTensors(Node* node) const;

  // Layers.

  // The layer at a node that is still torch's; else null.
  Layer* layerAt(Node* node) const;
  // Gives the match's result. If it declined, `what` and the reason are noted for the node.
  template <typename Found>
  std::optional<Found> accept(Match<Found> match, Node* node, std::string_view what) {
    if (match.reason) noteDeclined(node, what, *match.reason);
    return std::move(match.found);
  }
  void noteDeclined(Node* node, std::string_view what, const std::string& reason);
  // Each note goes to the nearest layer, unless a later pass has fused its node after all.
  void reportDeclines();

  // Edits.

  // What is known of `old` holds for `value` too.
  void inherit(Value* old, Value* value);
  // The same, and points the readers of `old` at it.
  void replaceUses(Value* old, Value* value);
  // The same, and removes the node that made `old` if nothing else needs that.
  void replace(Value* old, Value* value);
  // `op` now does the work of the node, and of its layer if it is one.
  void creditLayer(Node* node, NativeOp& op);
  // The same, and the op's result replaces the node's. Nothing else may read the op's result.
  void fuse(Node* node, NativeOp& op);
  void remove(Node* node);
  // A quantized layer whose result nothing reads goes too, and is declined.
  void removeDeadCode();

  Graph& script;
  StaticValues& statics;
  Aliasing aliasing;
  Shapes shapes;

 private:
  NativeOp& adopt(std::unique_ptr<NativeOp> op, Node* before);
  NativeOp* find(const Node* node) const;
  Node* nearestNode(Node* node, const std::function<bool(Node*)>& isWanted) const;

  std::vector<std::unique_ptr<NativeOp>> ops_;  // a node holds its op's index; null once it is dead
  std::unordered_map<Node*, Layer*> layers_;
  Layer* firstLayer_ = nullptr;
  std::unordered_map<Node*, std::map<std::string, std::string>>
      declines_;  // the last reason for each kind of rewrite
  std::unordered_set<size_t> float32_, changedLayouts_, differentiated_, fusedWrites_;  // by Value::unique()
  std::optional<std::unordered_set<size_t>> observedLayouts_;
};

// Whether the node stands for a native op that has not been emitted yet.
bool isPlaceholder(const Node* node);

}  // namespace jitquant::native
