#include "backend/native/results.h"

#include "ops/table.h"
#include "ops/traits.h"

namespace jitquant::native {
namespace {

bool isContainerLiteral(Node* node) {
  return node->kind() == prim::TupleConstruct || node->kind() == prim::ListConstruct ||
         node->kind() == prim::DictConstruct;
}

// The values whose strides may not be those that torch gave them.
std::unordered_set<Value*> findChangedLayouts(NativeGraph& graph) {
  std::unordered_set<Value*> changed;
  std::vector<Value*> pending;
  const auto add = [&](c10::ArrayRef<Value*> values) {
    for (Value* value : values) {
      if (changed.insert(value).second) pending.push_back(value);
    }
  };
  for (Node* node : allNodes(graph.script)) {
    const NativeOp* op = graph.opAt(node);
    if (op && !op->givesContiguous()) add(op->output());
    for (Value* output : node->outputs()) {
      if (graph.hasChangedLayout(output)) add(output);
    }
  }
  while (!pending.empty()) {
    Value* value = pending.back();
    pending.pop_back();
    for (const Use& use : value->uses()) {
      Node* user = use.user;
      if (isPlaceholder(user) || hasRule(user, Rule::Metadata) || hasTrait(user, Trait::ForgetsStrides))
        continue;
      // Only with four or five dimensions does cat follow the layout of its parts.
      if (hasFamily(user, Family::Concat) && graph.infoOf(user->output()).rank.value_or(4) < 4) continue;
      if (Value* output = branchOutputOf(use)) {
        add(output);
        continue;
      }
      if (user->kind() == prim::Return) user = user->owningBlock()->owningNode();
      if (!user) continue;
      add(user->outputs());
      for (Block* block : user->blocks()) add(block->inputs());
    }
  }
  return changed;
}

}  // namespace

void protectResults(NativeGraph& graph) {
  const std::unordered_set<Value*> changed = findChangedLayouts(graph);
  // A copy would hide a later write to the tensor.
  const auto protect = [&](Node* holder) {
    for (size_t i = 0; i < holder->inputs().size(); ++i) {
      Value* value = holder->input(i);
      if (isTensor(value) && changed.contains(value) && !graph.aliasing.isPinned(value) &&
          !graph.aliasing.isStored(value))
        holder->replaceInput(i, Builder::before(holder).contiguous(value));
    }
  };
  const std::function<bool(Value*)> reachesCaller = [&](Value* container) {
    return std::ranges::any_of(container->uses(), [&](const Use& use) {
      Value* outer = isContainerLiteral(use.user) ? use.user->output() : branchOutputOf(use);
      return use.user == graph.script.return_node() || (outer && reachesCaller(outer));
    });
  };
  for (Node* node : allNodes(graph.script)) {
    Value* container = isContainerLiteral(node)                             ? node->output()
                       : isAnyOf(node, {"aten::append", "aten::_set_item"}) ? node->input(0)
                                                                            : nullptr;
    if (container && reachesCaller(container)) protect(node);
  }
  protect(graph.script.return_node());
}

void protectViews(NativeGraph& graph) {
  for (Node* node : allNodes(graph.script)) {
    if (!hasTrait(node, Trait::NeedsStrides) || graph.aliasing.isPinned(node->output())) continue;
    if (is(node, "aten::view_as")) {
      changeKind(node, "aten::reshape_as");
    } else if (!node->schema().overload_name().starts_with("dtype")) {
      changeKind(node, "aten::reshape");
    } else {
      node->replaceInput(0, Builder::before(node).contiguous(node->input(0)));
    }
  }
}

}  // namespace jitquant::native
