#include "lower/batch.h"

namespace jitquant {
namespace {

constexpr const char* kAdd = "def f(x: Tensor):\n    return x.unsqueeze(0)";
// Contiguous, since a channels-last tensor gets a stride that pools misread when its batch comes back.
constexpr const char* kRemove = "def f(y: Tensor):\n    return y.squeeze(0).contiguous()";

// The branch's attribute is the rank if it adds the dimension, and minus the rank if it removes it.
int64_t markOf(Node* node) {
  return node->kind() == prim::If && node->hasAttribute(attr::dim) ? node->i(attr::dim) : 0;
}

Value* operandOf(Node* branch) {
  return branch->blocks()[1]->outputs()[0];
}

}  // namespace

Value* withBatchDimension(Builder& builder, Value* input, int64_t rank,
                          const std::function<Value*(Value*)>& kernel) {
  Value* unbatched = builder.call("aten::lt", {builder.call("aten::dim", {input}, c10::IntType::get()), rank},
                                  c10::BoolType::get());
  const auto ifUnbatched = [&](const char* source, Value* value, int64_t mark) {
    Value* result = builder.select(
        unbatched, [&](Builder& arm) { return arm.script(source, {value}); },
        [&](Builder&) { return value; });
    result->node()->i_(attr::dim, mark);
    return result->setType(c10::TensorType::get());
  };
  return ifUnbatched(kRemove, kernel(ifUnbatched(kAdd, input, rank)), -rank);
}

Value* beforeBatchRemoval(Value* value) {
  Value* operand = markOf(value->node()) < 0 ? operandOf(value->node()) : nullptr;
  return operand && operand->uses().size() == 2 ? operand : value;  // one use in each arm
}

void keepBatchDimensions(Graph& graph) {
  const auto nodes = allNodes(graph);
  for (Node* add : nodes) {
    Node* remove = markOf(add) > 0 ? operandOf(add)->node() : nullptr;
    if (!remove || markOf(remove) != -markOf(add)) continue;
    add->output()->replaceAllUsesWith(operandOf(remove));
    add->input()->replaceAllUsesWith(remove->input());
  }
  for (Node* node : nodes) {
    if (markOf(node) > 0) node->removeAttribute(attr::dim);
  }
}

}  // namespace jitquant
