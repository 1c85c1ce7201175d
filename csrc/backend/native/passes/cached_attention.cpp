// The `cat` that extends a KV cache joins the attention that reads it, which then writes the new cache while
// it reads the old one. What else reads the cache moves behind the op.
#include "backend/native/graph/key_views.h"
#include "backend/native/graph/kv_caches.h"
#include "backend/native/graph/postponing.h"
#include "backend/native/passes/passes.h"
#include "transforms/speed/stores.h"

namespace jitquant::native {
namespace {

// The keys or the values of one op.
struct FoundCache {
  Value* cache() const { return chain.back(); }

  std::vector<Value*> chain;  // from the operand back to a `cat`, or to an `if` that has one in some arm
  KeyView view;
};

struct FoundCaches {
  FoundCache keys, values;
  std::vector<Node*> sizeReads, postponed;
};

struct CacheParts {
  Value *past, *fresh;
};

class CacheFuser {
 public:
  explicit CacheFuser(NativeGraph& graph) : graph_(graph), caches_(graph) {
    for (Node* node : allNodes(graph.script)) {
      const auto update = graph.accept(caches_.match(node), node, kWhat);
      if (!update) continue;
      updates_.emplace(node->output(), *update);
      // These notes go with their nodes, or give way to a better reason.
      if (update->past) graph.noteDeclined(node, kWhat, "no attention op reads all of it, row by row");
    }
  }

  void visit(AttentionOp& op) {
    const Match<FoundCaches> match = matchBoth(op);
    if (match.found) return fuse(op, *match.found);
    for (Value* operand : {op.key.get(), op.value.get()}) {
      for (Value* leaf : match.reason ? leavesOf(chainOf(operand).back()) : std::vector<Value*>()) {
        if (updates_.contains(leaf)) graph_.noteDeclined(leaf->node(), kWhat, *match.reason);
      }
    }
  }

 private:
  static constexpr const char* kWhat = "KV cache";

  // What each way through the branches gives for the value.
  static std::vector<Value*> leavesOf(Value* value) {
    if (value->node()->kind() != prim::If) return {value};
    std::vector<Value*> leaves;
    for (Block* arm : value->node()->blocks()) {
      Value* own = arm->outputs()[value->offset()];
      std::ranges::copy(isMadeOnlyFor(own, arm) ? leavesOf(own) : std::vector{own},
                        std::back_inserter(leaves));
    }
    return leaves;
  }

  static bool isMadeOnlyFor(Value* value, Block* arm) {
    return value->node()->owningBlock() == arm && soleUser(value);
  }

  std::vector<Value*> chainOf(Value* operand) { return viewChainOf(operand, graph_); }

  Match<FoundCache> matchOne(Value* operand, const AttentionOp& op) {
    const std::vector<Value*> chain = chainOf(operand);
    Value* cache = chain.back();
    const std::vector<Value*> leaves = leavesOf(cache);
    if (std::ranges::none_of(leaves, [&](Value* leaf) { return updates_.contains(leaf); })) return {};
    if (cache->node()->owningBlock() != op.node->owningBlock())
      return Declined{"its attention is in another branch or loop"};
    const auto view = keyViewOf(chain, graph_);
    if (!view || view->repeats != 1)
      return Declined{"it is not known how its dimensions become those of attention"};
    const int64_t rank = *graph_.infoOf(cache).rank;
    if (view->sequenceDim >= rank - 1) return Declined{"it is stored transposed"};
    for (Value* leaf : leaves) {
      const auto update = updates_.find(leaf);
      if (update == updates_.end()) {
        if (!graph_.isFloat32(leaf)) return kMayNotBeFloat32;
        if (!caches_.keepsItsValues(leaf)) return kChangedInPlace;
      } else if (view->sequenceDim < 0 || (update->second.dim + rank) % rank != view->sequenceDim) {
        return Declined{"it does not grow along the keys of its attention"};
      } else if (leaf != cache && (!soleUser(leaf) || dominates(leaf->node(), cache->node()))) {
        return Declined{"other code reads it before its attention"};
      }
    }
    if (!caches_.keepsItsValues(cache)) return kChangedInPlace;
    if (graph_.isLayoutObserved(cache)) return kLayoutIsObserved;
    return FoundCache{chain, *view};
  }

  Match<FoundCaches> matchBoth(const AttentionOp& op) {
    const auto keys = matchOne(op.key, op), values = matchOne(op.value, op);
    if (keys.reason || values.reason) return Declined{keys.reason ? *keys.reason : *values.reason};
    if (!keys.found && !values.found) return {};
    if (!keys.found || !values.found || keys.found->cache() == values.found->cache() ||
        !keys.found->view.isArrangedLike(values.found->view) ||
        keys.found->view.sequenceDim != values.found->view.sequenceDim)
      return Declined{"its keys and values are not two caches of one layout"};

    FoundCaches found{*keys.found, *values.found, {}, {}};
    Node *first = found.keys.cache()->node(), *second = found.values.cache()->node();
    if (first != second && second->isBefore(first)) std::swap(first, second);
    const auto isSizeRead = [&](Node* node) {
      const bool is = canAnswer(node, found.keys) || canAnswer(node, found.values);
      if (is) found.sizeReads.push_back(node);
      return is;
    };
    std::unordered_set<Value*> late{found.keys.cache(), found.values.cache()};
    found.postponed = nodesToPostpone(first, op.node, late, isSizeRead, graph_);
    for (Node* node : found.postponed) late.insert(node->outputs().begin(), node->outputs().end());
    const bool isNeededEarly =
        std::ranges::count(found.postponed, second) > 0 ||
        std::ranges::any_of(op.ports, [&](const Port* port) {
          return port != &op.key && port != &op.value &&
                 (late.contains(*port) ||
                  (!graph_.isNeverWritten(*port) && std::ranges::any_of(found.postponed, writes)));
        });
    if (isNeededEarly) return Declined{"other code reads it before its attention"};
    return found;
  }

  static bool writes(Node* node) {
    return isOpaqueCall(node) || !node->blocks().empty() || (isInPlace(node) && isTensor(node->input(0)));
  }

  // The sizes that a node reads of the cache or of a view on the way to attention.
  std::optional<Extents> sizesReadBy(Node* node, const FoundCache& found) {
    if (!is(node, "aten::size") || std::ranges::count(found.chain, node->input(0)) == 0) return std::nullopt;
    const auto all = graph_.shapes.extentsOf(node->input(0));
    if (!all || node->inputs().size() == 1) return all;
    const auto dim = graph_.dimFromEnd(node->input(0), node->input(1));
    return dim && -*dim <= std::ssize(*all) ? std::optional(Extents{all->end()[*dim]}) : std::nullopt;
  }

  // Whether the node only asks what the two parts of the cache can tell.
  bool canAnswer(Node* node, const FoundCache& found) {
    if (isAnyOf(node, {"prim::dtype", "prim::device"}))
      return std::ranges::count(found.chain, node->input(0)) > 0;
    const auto sizes = sizesReadBy(node, found);
    const Extents own = *graph_.shapes.extentsOf(found.cache());
    return sizes && std::ranges::all_of(*sizes, [&](const Extent& size) {
             return size.number() || std::ranges::count(own, size) > 0;
           });
  }

  void answer(Node* node, const FoundCache& found, const CacheParts& parts) {
    Builder builder = Builder::before(node);
    if (!is(node, "aten::size")) {
      const bool asksDtype =
          node->kind() == prim::dtype;  // which is float32 even if the new part is bfloat16
      return node->output()->replaceAllUsesWith(asksDtype ? builder.constant(static_cast<int64_t>(at::kFloat))
                                                          : builder.repeat(node, {parts.fresh})->output());
    }
    constexpr const char* kLength = R"(
def f(past: Optional[Tensor], dim: int, added: int) -> int:
    length = added
    if past is not None and past.dim() > 1:
        length += past.size(dim)
    return length
)";
    const Extents own = *graph_.shapes.extentsOf(found.cache()), wanted = *sizesReadBy(node, found);
    std::vector<Value*> sizes;
    for (const Extent& extent : wanted) {
      const int64_t dim = std::ranges::find(own, extent) - own.begin();
      Value* size = extent.number() ? builder.constant(*extent.number())
                                    : builder.call("aten::size", {parts.fresh, dim}, c10::IntType::get());
      const bool grows = dim == found.view.sequenceDim && parts.past;
      sizes.push_back(grows ? builder.script(kLength, {parts.past, dim, size}) : size);
    }
    node->output()->replaceAllUsesWith(node->inputs().size() == 1 ? builder.list(c10::IntType::get(), sizes)
                                                                  : sizes[0]);
  }

  // An `if` gets two more results for them.
  CacheParts partsOf(Value* cache, NativeOp& op) {
    if (const auto update = updates_.extract(cache)) {
      graph_.creditLayer(cache->node(), op);
      return {update.mapped().past, update.mapped().fresh};
    }
    Node* branch = cache->node();
    if (branch->kind() != prim::If) return {nullptr, cache};
    for (Block* arm : branch->blocks()) {
      Value* own = arm->outputs()[cache->offset()];
      const CacheParts parts = isMadeOnlyFor(own, arm) ? partsOf(own, op) : CacheParts{nullptr, own};
      arm->registerOutput(parts.past ? parts.past : Builder::atEnd(arm).constant(IValue()));
      arm->registerOutput(parts.fresh);
    }
    Value* past = branch->addOutput()->setType(c10::OptionalType::ofTensor());
    return {past, branch->addOutput()->setType(c10::TensorType::get())};
  }

  void fuse(AttentionOp& old, const FoundCaches& found) {
    CachedAttentionOp& op = graph_.insert<CachedAttentionOp>(old.node);
    op.takeOver(old);
    const CacheParts keys = partsOf(found.keys.cache(), op), values = partsOf(found.values.cache(), op);
    op.pastKey = keys.past, op.key = keys.fresh;
    op.pastValue = values.past, op.value = values.fresh;
    const KeyView& view = found.keys.view;
    op.dim = view.sequenceDim, op.headWidth = view.headWidth, op.order = view.order,
    op.mergesHeads = view.mergesHeads;
    for (Node* node : found.sizeReads) {
      canAnswer(node, found.keys) ? answer(node, found.keys, keys) : answer(node, found.values, values);
      graph_.remove(node);
    }
    graph_.replace(old.output(), op.output());
    for (Node* node : found.postponed | std::views::reverse) node->moveAfter(op.node);
    graph_.replaceUses(found.keys.cache(), op.node->output(1));
    graph_.replaceUses(found.values.cache(), op.node->output(2));
  }

  NativeGraph& graph_;
  const KvCaches caches_;
  std::unordered_map<Value*, CacheUpdate> updates_;  // by the result of the `cat`
};

}  // namespace

void fuseCacheIntoAttention(NativeGraph& graph) {
  CacheFuser fuser(graph);
  for (AttentionOp* op : graph.ops<AttentionOp>()) fuser.visit(*op);
}

}  // namespace jitquant::native
