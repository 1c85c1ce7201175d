#include "transforms/speed/stores.h"

#include "ir/builder.h"

namespace jitquant {
namespace {

bool isStore(Node* node) {
  return node->kind() == prim::SetAttr || is(node, "aten::_set_item");
}

class StoreForwarder {
 public:
  explicit StoreForwarder(StaticValues& statics) : statics_(statics) {}

  void visit(Block* block) {
    Stores stores;
    for (Node* node = block->nodes().front(); node != block->return_node();) {
      if (Block* arm = armPastAssertion(node)) {
        Node* before = node->prev();
        keepBranch(node, arm);
        node = before->next();
        continue;
      }
      for (Block* inner : node->blocks()) visit(inner);
      if (node->kind() == prim::If) mergeStores(node);
      forward(node, stores);
      forget(node, stores);
      if (isStore(node) && slotOf(node) != "[" && isTensor(node->inputs().back()))
        stores[*slotOf(node)] = node;
      node = node->next();
    }
  }

 private:
  using Stores = std::map<std::string, Node*>;  // the last one to each slot, while it holds

  bool haveSameObject(Node* first, Node* second) {
    const auto one = statics_.module(first->input(0)), other = statics_.module(second->input(0));
    return first->input(0) == second->input(0) || (one && other && one->_ivalue() == other->_ivalue());
  }

  void forward(Node* node, const Stores& stores) {
    if (node->kind() == prim::unchecked_cast && isTensor(node->input()) && isTensor(node->output()))
      return node->output()->replaceAllUsesWith(node->input());
    const auto slot = isStore(node) ? std::nullopt : slotOf(node);
    const auto store = slot ? stores.find(*slot) : stores.end();
    if (store == stores.end() || !haveSameObject(node, store->second)) return;
    // Other readers of an optional may need that type to find their overload.
    const auto takesTensor = [](const Use& use) {
      return isTensor(valueOf(use)) ||
             isAnyOf(use.user, {"prim::unchecked_cast", "aten::__is__", "aten::__isnot__"});
    };
    for (const Use& use : std::vector(node->output()->uses())) {
      if (takesTensor(use)) use.user->replaceInput(use.offset, store->second->inputs().back());
    }
  }

  static void forget(Node* node, Stores& stores) {
    if (stores.empty()) return;
    for (Block* block : node->blocks()) {
      for (Node* inner : block->nodes()) forget(inner, stores);
    }
    const auto slot = isStore(node) ? slotOf(node) : std::nullopt;
    if (isOpaqueCall(node)) {
      stores.clear();
    } else if (slot && slot != "[") {
      stores.erase(*slot);
    } else if (isInPlace(node) && !isTensor(node->input(0))) {
      std::erase_if(stores, [](const auto& entry) { return entry.first.starts_with("["); });
    }
  }

  // `assert tensor is not None` always holds. Returns the arm that is taken.
  static Block* armPastAssertion(Node* node) {
    Node* test = node->kind() == prim::If ? node->input()->node() : nullptr;
    if (!test || !isAnyOf(test, {"aten::__is__", "aten::__isnot__"}) || !isTensor(test->input(0)) ||
        !test->input(1)->mustBeNone())
      return nullptr;
    const size_t taken = is(test, "aten::__is__") ? 1 : 0;
    const bool onlyRaises = std::ranges::all_of(allNodes(node->blocks()[1 - taken]), [](Node* inner) {
      return isAnyOf(inner, {"prim::RaiseException", "prim::Constant", "prim::Uninitialized"});
    });
    return onlyRaises ? node->blocks()[taken] : nullptr;
  }

  // The assignments of tensors to attributes after which the arm does not touch that attribute.
  static Stores lastStoresOf(Block* arm) {
    Stores stores;
    for (Node* node : allNodes(arm)) {
      if (isOpaqueCall(node) || node->kind() == prim::RaiseException) stores.clear();
      if (const auto slot = slotOf(node)) stores.erase(*slot);
      if (node->kind() == prim::SetAttr && node->owningBlock() == arm && isTensor(node->input(1)))
        stores[*slotOf(node)] = node;
    }
    return stores;
  }

  void mergeStores(Node* branch) {
    const Stores others = lastStoresOf(branch->blocks()[1]);
    for (const auto& [slot, first] : others.empty() ? Stores() : lastStoresOf(branch->blocks()[0])) {
      Node* second = others.contains(slot) ? others.at(slot) : nullptr;
      if (!second || !statics_.module(first->input(0)) || !haveSameObject(first, second)) continue;
      Builder builder = Builder::after(branch);
      builder.setAttr(builder.reuse(first->input(0)), first->s(attr::name),
                      branch->addOutput()->setType(c10::TensorType::get()));
      for (Node* store : {first, second}) {
        store->owningBlock()->registerOutput(store->input(1));
        store->destroy();
      }
    }
  }

  StaticValues& statics_;
};

}  // namespace

std::optional<std::string> slotOf(Node* node) {
  if (node->kind() == prim::GetAttr || node->kind() == prim::SetAttr) return "." + node->s(attr::name);
  if (!isAnyOf(node, {"aten::__getitem__", "aten::_set_item"})) return std::nullopt;
  const auto key = torch::jit::toIValue(node->input(1));
  if (key && key->isString()) return "['" + key->toStringRef();
  return key && key->isInt() && key->toInt() >= 0 ? c10::str("[", key->toInt()) : "[";
}

bool isOpaqueCall(const Node* node) {
  return isAnyOf(node, {"prim::CallMethod", "prim::CallFunction", "prim::PythonOp", "prim::fork",
                        "aten::wait", "prim::awaitable_wait", "prim::Enter", "prim::Exit"});
}

void forwardStores(Graph& graph, StaticValues& statics) {
  if (std::ranges::any_of(allNodes(graph), isStore)) StoreForwarder(statics).visit(graph.block());
}

}  // namespace jitquant
