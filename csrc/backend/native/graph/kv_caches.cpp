#include "backend/native/graph/kv_caches.h"

#include "ops/table.h"
#include "ops/traits.h"
#include "transforms/speed/stores.h"

namespace jitquant::native {
namespace {

constexpr size_t kMaxVisited = 64;  // keeps a pass linear in the size of the graph

bool isProduct(Node* node) {
  return isAnyOf(node, {"aten::matmul", "aten::bmm", "aten::baddbmm", "aten::einsum",
                        "aten::scaled_dot_product_attention"});
}

// Its result is still the keys or values, or some of them.
bool passesCacheOn(Node* node) {
  return (hasTrait(node, Trait::PassesStrides) && !isAnyOf(node, {"aten::add", "aten::sub"})) ||
         hasTrait(node, Trait::Reshapes) ||
         isAnyOf(node,
                 {"aten::to", "aten::type_as", "aten::clone", "aten::mT", "aten::repeat", "aten::tile",
                  "aten::repeat_interleave", "aten::index_select", "aten::index", "aten::stack",
                  "aten::unbind", "aten::chunk", "aten::split", "aten::split_with_sizes", "aten::__getitem__",
                  "prim::ListUnpack", "prim::TupleUnpack", "prim::TupleIndex", "prim::unchecked_cast"});
}

}  // namespace

KvCaches::KvCaches(NativeGraph& graph) : graph_(graph) {
  for (Node* node : allNodes(graph.script)) {
    if (node->kind() == prim::GetAttr && !isModule(node->output()) && !graph.statics.isStatic(node->output()))
      attributeReads_[node->s(attr::name)].push_back(node->output());
    const bool changesContainer =
        isAnyOf(node, {"aten::_set_item", "aten::append", "aten::pop", "aten::clear"});
    writesSharedTensors_ |=
        isOpaqueCall(node) ||
        (isInPlace(node) && !changesContainer &&
         std::ranges::any_of(node->inputs(), [&](Value* input) { return graph.aliasing.isPinned(input); }));
  }
}

bool KvCaches::keepsItsValues(const Value* tensor) const {
  return !graph_.isWritten(tensor) && !(writesSharedTensors_ && graph_.aliasing.isPinned(tensor));
}

// An argument, state, or a value that a loop carries.
bool KvCaches::isFromEarlierStep(Value* past) const {
  std::vector<Value*> reached{past};
  for (size_t i = 0; i < std::min(reached.size(), kMaxVisited); ++i) {
    Node* node = reached[i]->node();
    if (graph_.statics.isStatic(reached[i])) continue;
    if (node->kind() == prim::Param || node->kind() == prim::GetAttr) return true;
    if (node->kind() == prim::If) {
      for (Block* arm : node->blocks()) reached.push_back(arm->outputs()[reached[i]->offset()]);
    } else if (isAnyOf(node, {"prim::TupleConstruct", "prim::TupleSlice", "prim::ListConstruct"})) {
      std::ranges::copy(node->inputs() | std::views::take(kMaxVisited), std::back_inserter(reached));
    } else if (!node->inputs().empty() && passesCacheOn(node) && !is(node, "aten::neg")) {
      reached.push_back(node->input(0));
    }
  }
  return false;
}

bool KvCaches::reachesAttention(Value* cache) const {
  std::vector<Value*> reached{cache};
  for (size_t i = 0; i < std::min(reached.size(), kMaxVisited); ++i) {
    for (const Use& use : reached[i]->uses()) {
      Node* user = use.user;
      const auto* op = graph_.opAt<AttentionOp>(user);
      if (op ? op->key == reached[i] || op->value == reached[i] : isProduct(user) && use.offset > 0)
        return true;
      if (Value* output = branchOutputOf(use)) {
        reached.push_back(output);
      } else if (user->kind() == prim::SetAttr && attributeReads_.contains(user->s(attr::name))) {
        for (Value* read : attributeReads_.at(user->s(attr::name)) | std::views::take(kMaxVisited / 8))
          reached.push_back(read);
      } else if (passesCacheOn(user) || graph_.opAt<RopeOp>(user)) {
        reached.insert(reached.end(), user->outputs().begin(), user->outputs().end());
      }
    }
  }
  return false;
}

Match<CacheUpdate> KvCaches::match(Node* cat) const {
  if (!hasFamily(cat, Family::Concat) || is(cat, "aten::stack") || cat->inputs().size() != 2) return {};
  Node* list = cat->input(0)->node();
  if (list->kind() != prim::ListConstruct || !soleUser(list->output()) || list->inputs().empty()) return {};
  Value *past = list->inputs().size() > 1 ? list->input(0) : nullptr, *fresh = list->inputs().back(),
        *cache = cat->output();
  const bool isKept = graph_.aliasing.isReturned(cache) || graph_.aliasing.isStored(cache);
  if (past == fresh || !(past ? isFromEarlierStep(past) : isKept) || !reachesAttention(cache) ||
      graph_.needsGradient(cat))
    return {};
  const auto dim = graph_.number(cat->input(1));
  if (!dim) return kArgumentsVary;
  if (list->inputs().size() > 2) return Declined{"it is joined from more than two parts"};
  if (!graph_.isFloat32(fresh)) return kMayNotBeFloat32;
  if (!keepsItsValues(cache) || !keepsItsValues(fresh) || (past && !keepsItsValues(past)))
    return kChangedInPlace;
  if (graph_.isLayoutObserved(cache)) return kLayoutIsObserved;
  return CacheUpdate{cat, past, fresh, static_cast<int64_t>(*dim)};
}

}  // namespace jitquant::native
