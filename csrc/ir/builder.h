// Inserts nodes at one place, without the cost of matching schemas.
#pragma once

#include <functional>

#include "ir/graph.h"

namespace jitquant {

// A value of the graph, or a constant that becomes one.
struct Operand {
  Operand(Value* value) : value(value) {}
  template <typename T>
    requires std::is_constructible_v<IValue, T> && (!std::is_pointer_v<std::decay_t<T>>)
  Operand(T&& constant) : constant(std::forward<T>(constant)) {}

  Value* value = nullptr;
  IValue constant;
};

class Builder {
 public:
  // New nodes take their module path and source line from `node`.
  static Builder before(Node* node) { return {node, node}; }
  static Builder after(Node* node) { return {node->next(), node}; }
  static Builder atEnd(Block* block) { return before(block->return_node()); }

  Node* insert(Node* node);
  Node* node(std::string_view kind, const std::vector<Operand>& inputs, const std::vector<TypePtr>& outputs);
  Value* call(std::string_view kind, const std::vector<Operand>& inputs,
              const TypePtr& type = c10::TensorType::get());
  Value* constant(const IValue& value);
  Value* list(const TypePtr& element, const std::vector<Value*>& values);
  Value* contiguous(Value* tensor);
  Value* toDtype(Value* tensor, const Operand& dtype);
  Value* unwrap(Value* optionalTensor);  // which must not be None
  Value* getAttr(Value* object, const std::string& name);
  Value* readPath(const std::string& path);  // a chain of GetAttr from self
  void setAttr(Value* object, const std::string& name, const Operand& value);
  Value* callMethod(Value* object, const std::string& name, const std::vector<Operand>& arguments);

  // `value` if it is in scope here; else its computation, which must be pure, is repeated.
  Value* reuse(Value* value);

  using Arm = std::function<Value*(Builder&)>;
  Value* select(Value* condition, const Arm& ifTrue, const Arm& ifFalse);
  // Where `condition` holds, `faster` stands in for `steps`. They are in program order, and move to the other
  // arm.
  void bypass(const std::vector<Node*>& steps, Value* condition, const Arm& faster);
  void when(Value* condition, const std::function<void(Builder&)>& body);
  void raise(const std::string& message);

  // Calls the op of `like` on other inputs.
  Node* repeat(Node* like, const std::vector<Value*>& inputs);

  Value* inlined(Graph& callee, const std::vector<Value*>& arguments);

  // Inlines `source`, a TorchScript function named f. Each source is compiled once.
  Value* script(const char* source, const std::vector<Operand>& arguments);

 private:
  Builder(Node* next, Node* origin) : next_(next), scope_(origin->scope()), range_(origin->sourceRange()) {}
  Builder within(Block* block) const;
  Graph& graph() const { return *next_->owningGraph(); }
  std::vector<Value*> values(const std::vector<Operand>& operands);

  Node* next_;
  torch::jit::ScopePtr scope_;
  torch::jit::SourceRange range_;
};

}  // namespace jitquant
