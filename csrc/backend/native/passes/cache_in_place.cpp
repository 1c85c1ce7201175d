// A KV cache grows in a buffer with room, and a stack of such caches shares one buffer.
#include "backend/native/graph/kv_caches.h"
#include "backend/native/passes/passes.h"

namespace jitquant::native {
namespace {

// Both counted from the start.
struct CacheDims {
  int64_t rank, sequence;
};

class InPlaceAppender {
 public:
  explicit InPlaceAppender(NativeGraph& graph) : graph_(graph), caches_(graph) {}

  void visit(Node* node) {
    if (const auto update = graph_.accept(caches_.match(node), node, "KV cache")) {
      append(*update);
    } else if (const auto dims = graph_.accept(matchStack(node), node, "KV cache")) {
      stack(node, dims->first, dims->second);
    } else if (is(node, "aten::contiguous") && isCache(node->input(0)) &&
               graph_.number(node->input(1)) == 0) {
      graph_.replace(node->output(), node->input(0));  // after a `cat` it did nothing
    }
  }

 private:
  // Also if a branch gives it at some steps.
  Value* originOf(Value* value) const {
    if (dims_.contains(value)) return value;
    for (Block* arm : value->node()->kind() == prim::If ? value->node()->blocks() : c10::ArrayRef<Block*>()) {
      if (Value* found = originOf(arm->outputs()[value->offset()])) return found;
    }
    return nullptr;
  }
  bool isCache(Value* value) const { return dims_.contains(value); }

  // Unlike that of a `cat`, the dtype of an append does not depend on the past.
  bool isFloat32(Value* value) const {
    if (graph_.isFloat32(value) || value->node()->kind() != prim::If) return graph_.isFloat32(value);
    return std::ranges::all_of(value->node()->blocks(),
                               [&](Block* arm) { return isFloat32(arm->outputs()[value->offset()]); });
  }

  void append(const CacheUpdate& update) {
    AppendCacheOp& op = graph_.insert<AppendCacheOp>(update.cat);
    op.past = update.past;
    op.input = update.fresh;
    op.dim = update.dim;
    const auto rank = graph_.infoOf(update.fresh).rank;
    dims_[op.output()] =
        rank ? std::optional(CacheDims{*rank, update.dim < 0 ? update.dim + *rank : update.dim})
             : std::nullopt;
    graph_.fuse(update.cat, op);
  }

  // The new dimension, and the dimensions of the stack.
  Match<std::pair<int64_t, CacheDims>> matchStack(Node* node) const {
    Node* list = is(node, "aten::stack") && node->inputs().size() == 2 ? node->input(0)->node() : nullptr;
    if (!list) return {};
    if (list->kind() != prim::ListConstruct || !soleUser(list->output())) {
      const bool holdsCache =
          std::ranges::any_of(list->inputs(), [&](Value* part) { return originOf(part); }) ||
          std::ranges::any_of(node->input(0)->uses(),
                              [&](const Use& use) { return originOf(use.user->inputs().back()); });
      return holdsCache ? Declined{"it is stacked from a list whose elements are not known"}
                        : Match<std::pair<int64_t, CacheDims>>();
    }
    const auto parts = list->inputs();
    if (std::ranges::none_of(parts, [&](Value* part) { return originOf(part); })) return {};
    if (!std::ranges::all_of(parts, [&](Value* part) { return originOf(part) && isFloat32(part); }))
      return Declined{"it is stacked with other tensors"};
    const auto dims = dims_.at(originOf(parts[0]));
    const auto given = graph_.number(node->input(1));
    if (!dims || !given) return Declined{"it is stacked, and its rank is not known"};
    const auto axis = static_cast<int64_t>(*given < 0 ? *given + dims->rank + 1 : *given);
    if (axis < 0 || axis > std::min(dims->sequence, dims->rank - 2))
      return Declined{"it is stacked within its rows"};
    if (!caches_.keepsItsValues(node->output()) ||
        !std::ranges::all_of(parts, [&](Value* part) { return caches_.keepsItsValues(part); }))
      return kChangedInPlace;
    if (graph_.isLayoutObserved(node->output())) return kLayoutIsObserved;
    return std::pair(axis, CacheDims{dims->rank + 1, dims->sequence + 1});
  }

  void stack(Node* node, int64_t axis, const CacheDims& dims) {
    const auto parts = node->input(0)->node()->inputs();
    StackCacheOp* last = nullptr;
    for (Value* part : parts) {
      StackCacheOp& op = graph_.insert<StackCacheOp>(node);
      op.earlier = last ? last->output() : nullptr;
      op.input = part;
      op.axis = axis, op.count = std::ssize(parts), op.dim = dims.sequence;
      last = &op;
    }
    dims_[last->output()] = dims;
    graph_.fuse(node, *last);
  }

  NativeGraph& graph_;
  const KvCaches caches_;
  std::unordered_map<Value*, std::optional<CacheDims>> dims_;  // of each result of the two ops
};

}  // namespace

void appendCachesInPlace(NativeGraph& graph) {
  InPlaceAppender appender(graph);
  for (Node* node : allNodes(graph.script)) appender.visit(node);
}

}  // namespace jitquant::native
