#include "ops/gradients.h"

namespace jitquant {
namespace {

// The values that `value` is computed from in one step, or that are put into it.
std::vector<Value*> sourcesOf(Value* value, const std::vector<Node*>& nodes, const Aliasing& aliasing) {
  Node* node = value->node();
  if (node->kind() == prim::Param && node->owningBlock()->owningNode())
    node = node->owningBlock()->owningNode();
  std::vector<Value*> sources;
  const auto add = [&](c10::ArrayRef<Value*> values) {
    sources.insert(sources.end(), values.begin(), values.end());
  };
  if (!is(node, "aten::detach")) add(node->inputs());
  for (Block* block : node->blocks()) add(block->outputs());
  for (const Use& use : value->uses()) {
    if (use.offset == 0 && !isModule(value) && (isInPlace(use.user) || use.user->kind() == prim::SetAttr))
      add(use.user->inputs());
  }
  if (aliasing.isPinned(value)) {
    for (Node* writer : aliasing.writersOf(value)) add(writer->inputs());
  }
  if (node->kind() != prim::GetAttr || isModule(value)) return sources;
  for (Node* store : nodes) {
    if (store->kind() == prim::SetAttr && store->s(attr::name) == node->s(attr::name)) add(store->inputs());
  }
  return sources;
}

}  // namespace

std::unordered_set<Node*> differentiatedNodes(Graph& graph, const Aliasing& aliasing) {
  const std::vector<Node*> nodes = allNodes(graph);
  std::vector<Value*> reached;
  for (Node* node : nodes) {
    if (isAnyOf(node, {"aten::grad", "aten::backward"})) reached.push_back(node->input(0));
  }
  std::unordered_set<Value*> seen(reached.begin(), reached.end());
  std::unordered_set<Node*> found;
  for (size_t i = 0; i < reached.size(); ++i) {
    found.insert(reached[i]->node());
    for (Value* source : sourcesOf(reached[i], nodes, aliasing)) {
      if (seen.insert(source).second) reached.push_back(source);
    }
  }
  return found;
}

}  // namespace jitquant
