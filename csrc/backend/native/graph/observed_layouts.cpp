#include "backend/native/graph/observed_layouts.h"

#include "ops/table.h"
#include "ops/traits.h"

namespace jitquant::native {
namespace {

bool mayHoldTensors(const TypePtr& type) {
  using enum c10::TypeKind;
  const c10::TypeKind kind = type->kind();
  if (kind == ClassType || kind == InterfaceType) return !type->is_module();
  return kind == TensorType || kind == AnyType || std::ranges::any_of(type->containedTypes(), mayHoldTensors);
}

// `contiguous` may return its input, whose dimensions of size 1 can have any stride.
bool hidesInputStrides(Node* node) {
  return hasRule(node, Rule::Metadata) ||
         (hasTrait(node, Trait::ForgetsStrides) && !hasTrait(node, Trait::MayBeView));
}

// The values that are put into an attribute or a container, from where any later read may take them.
std::vector<Value*> storedValues(const std::vector<Node*>& nodes) {
  std::vector<Value*> stored;
  for (Node* node : nodes) {
    if (node->kind() == prim::SetAttr || (isInPlace(node) && !isTensor(node->input(0))))
      stored.insert(stored.end(), node->inputs().begin(), node->inputs().end());
  }
  return stored;
}

}  // namespace

std::unordered_set<size_t> findObservedLayouts(Graph& graph, const Aliasing& aliasing, StaticValues& statics,
                                               const std::function<bool(Node*)>& setsOwnLayout) {
  const std::vector<Node*> nodes = allNodes(graph);
  std::unordered_set<size_t> observed;
  std::vector<Value*> pending, stored = storedValues(nodes);
  const auto observe = [&](c10::ArrayRef<Value*> values) {
    for (Value* value : values) {
      if (mayHoldTensors(value->type()) && observed.insert(value->unique()).second) pending.push_back(value);
    }
  };
  for (Node* node : nodes) {
    if (hasTrait(node, Trait::ReadsStrides) ||
        (hasTrait(node, Trait::MayBeView) && aliasing.isPinned(node->output())))
      observe(node->input(0));
  }
  while (!pending.empty()) {
    Value* value = pending.back();
    pending.pop_back();
    if (statics.isStatic(value)) continue;
    Node* node = value->node();
    if (node->kind() == prim::GetAttr || (!isTensor(value) && aliasing.isWritten(value)))
      observe(std::exchange(stored, {}));
    if (node->kind() == prim::Param) node = node->owningBlock()->owningNode();  // a loop, or null
    if (!node || hidesInputStrides(node) || setsOwnLayout(node)) continue;
    observe(node->inputs());
    for (Block* block : node->blocks())
      observe(node->kind() == prim::If ? block->outputs().slice(value->offset(), 1) : block->outputs());
  }
  return observed;
}

}  // namespace jitquant::native
