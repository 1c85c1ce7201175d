#include "backend/native/graph/postponing.h"

#include "transforms/speed/stores.h"

namespace jitquant::native {
namespace {

// Of a slot as in stores.h, of "tensors", or of everything.
struct Access {
  bool conflictsWith(const Access& other) const {
    return (writes || other.writes) && (covers(other) || other.covers(*this));
  }
  bool covers(const Access& other) const {
    return place.empty() || place == other.place || (place == "[" && other.place.starts_with("["));
  }

  std::string place;
  bool writes;
};

std::vector<Node*> withInnerNodes(Node* node) {
  std::vector<Node*> nodes{node};
  for (Block* block : node->blocks()) {
    std::ranges::copy(allNodes(block), std::back_inserter(nodes));
  }
  for (size_t i = 0, count = nodes.size(); i < count; ++i) {
    for (Block* block : nodes[i]->blocks()) nodes.push_back(block->return_node());
  }
  return nodes;
}

void addAccesses(Node* node, NativeGraph& graph, std::vector<Access>& accesses) {
  if (isOpaqueCall(node) || node->kind() == prim::Print || node->isNondeterministic())
    accesses.push_back({"", true});
  if (node->kind() == prim::GetAttr || node->kind() == prim::SetAttr)
    return accesses.push_back({*slotOf(node), node->kind() == prim::SetAttr});
  for (Value* input : node->inputs()) {
    if (graph.isNeverWritten(input)) continue;
    const bool isElement = input == node->input(0) && slotOf(node);
    const bool isLiteral = input->node()->kind() == prim::ListConstruct && soleUser(input);
    if (!isTensor(input) && !isLiteral)
      accesses.push_back({isElement ? *slotOf(node) : "[", isInPlace(node)});
    if (!slotOf(node) && !is(node, "aten::append")) accesses.push_back({"tensors", isInPlace(node)});
  }
}

}  // namespace

std::vector<Node*> nodesToPostpone(Node* first, Node* last, std::unordered_set<Value*> values,
                                   const std::function<bool(Node*)>& isExempt, NativeGraph& graph) {
  std::vector<Node*> postponed;
  std::vector<Access> postponedAccesses;
  for (Node* node = first->next(); node != last; node = node->next()) {
    if (isExempt(node)) continue;
    bool moves = false;
    std::vector<Access> accesses;
    for (Node* inner : withInnerNodes(node)) {
      moves |= std::ranges::any_of(inner->inputs(), [&](Value* input) { return values.contains(input); });
      addAccesses(inner, graph, accesses);
    }
    for (const Access& access : accesses)
      moves |= std::ranges::any_of(postponedAccesses,
                                   [&](const Access& other) { return access.conflictsWith(other); });
    if (!moves) continue;
    postponed.push_back(node);
    values.insert(node->outputs().begin(), node->outputs().end());
    postponedAccesses.insert(postponedAccesses.end(), accesses.begin(), accesses.end());
  }
  return postponed;
}

}  // namespace jitquant::native
