#include "ir/builder.h"

#include <torch/csrc/jit/frontend/resolver.h>

#include <mutex>
#include <ranges>

namespace jitquant {
namespace {

std::shared_ptr<Graph> compiledSnippet(const char* source) {
  static std::mutex mutex;
  static std::unordered_map<std::string, std::shared_ptr<Graph>> graphs;
  const std::lock_guard lock(mutex);
  auto& graph = graphs[source];
  if (!graph) {
    torch::jit::CompilationUnit unit;
    unit.define(std::nullopt, std::string(source) + "\n", torch::jit::nativeResolver(), nullptr);
    graph = torch::jit::toGraphFunction(unit.get_function("f")).graph();
  }
  return graph;
}

}  // namespace

Node* Builder::insert(Node* node) {
  node->setScope(scope_);
  node->setSourceRange(range_);
  return node->insertBefore(next_);
}

std::vector<Value*> Builder::values(const std::vector<Operand>& operands) {
  std::vector<Value*> result;
  for (const Operand& operand : operands) {
    result.push_back(operand.value ? operand.value : constant(operand.constant));
  }
  return result;
}

Node* Builder::node(std::string_view kind, const std::vector<Operand>& inputs,
                    const std::vector<TypePtr>& outputs) {
  Node* result = graph().create(Symbol::fromQualString(std::string(kind)), values(inputs), outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) result->output(i)->setType(outputs[i]);
  return insert(result);
}

Value* Builder::call(std::string_view kind, const std::vector<Operand>& inputs, const TypePtr& type) {
  return node(kind, inputs, {type})->output();
}

Value* Builder::constant(const IValue& value) {
  if (value.isObject()) {  // packed weights, which insertConstant refuses
    return node("prim::Constant", {}, {value.type()})->ival_(attr::value, value)->output();
  }
  const torch::jit::WithInsertPoint here(next_);
  const bool needsDetach = value.isTensor() && value.toTensor().requires_grad();
  Value* result = graph().insertConstant(needsDetach ? value.toTensor().detach() : value, range_, scope_);
  return isTensor(result) ? result->setType(c10::TensorType::get()) : result;
}

Value* Builder::list(const TypePtr& element, const std::vector<Value*>& values) {
  return insert(graph().createList(element, values))->output();
}

Value* Builder::contiguous(Value* tensor) {
  return call("aten::contiguous", {tensor, c10::MemoryFormat::Contiguous});
}

Value* Builder::toDtype(Value* tensor, const Operand& dtype) {
  return call("aten::to", {tensor, dtype, false, false, IValue()});
}

Node* Builder::repeat(Node* like, const std::vector<Value*>& inputs) {
  std::vector<TypePtr> outputs;
  for (Value* output : like->outputs()) outputs.push_back(output->type());
  return node(functionalName(like), {inputs.begin(), inputs.end()}, outputs)->copyAttributes(*like);
}

Value* Builder::unwrap(Value* optionalTensor) {
  return isTensor(optionalTensor) ? optionalTensor : call("prim::unchecked_cast", {optionalTensor});
}

Value* Builder::getAttr(Value* object, const std::string& name) {
  return insert(graph().createGetAttr(object, name))->output();
}

Value* Builder::readPath(const std::string& path) {
  Value* value = graph().inputs()[0];
  for (const auto name : std::views::split(path, '.')) value = getAttr(value, {name.begin(), name.end()});
  return value;
}

void Builder::setAttr(Value* object, const std::string& name, const Operand& value) {
  insert(graph().createSetAttr(object, name, values({value})[0]));
}

Value* Builder::callMethod(Value* object, const std::string& name, const std::vector<Operand>& arguments) {
  std::vector<Operand> inputs{object};
  inputs.insert(inputs.end(), arguments.begin(), arguments.end());
  const auto& schema = object->type()->expectRef<c10::ClassType>().getMethod(name).getSchema();
  return node("prim::CallMethod", inputs, {schema.returns()[0].type()})->s_(attr::name, name)->output();
}

Value* Builder::reuse(Value* value) {
  std::unordered_map<Node*, Node*> copies;
  const std::function<Value*(Value*)> inScope = [&](Value* original) {
    if (dominates(original->node(), next_)) return original;
    Node*& copy = copies[original->node()];
    if (!copy) copy = graph().createClone(original->node(), inScope)->insertBefore(next_);
    return copy->output(original->offset());
  };
  return inScope(value);
}

Builder Builder::within(Block* block) const {
  Builder inner = *this;
  inner.next_ = block->return_node();
  return inner;
}

Value* Builder::select(Value* condition, const Arm& ifTrue, const Arm& ifFalse) {
  Node* branch = node("prim::If", {condition}, {});
  for (const Arm* arm : {&ifTrue, &ifFalse}) {
    Block* block = branch->addBlock();
    Builder inner = within(block);
    block->registerOutput((*arm)(inner));
  }
  return branch->addOutput()->setType(branch->blocks()[0]->outputs()[0]->type());
}

void Builder::bypass(const std::vector<Node*>& steps, Value* condition, const Arm& faster) {
  Value* original = steps.back()->output();
  Value* result =
      interpose(original, [&] { return select(condition, faster, [&](Builder&) { return original; }); });
  for (Node* step : steps) step->moveBefore(result->node()->blocks()[1]->return_node());
}

void Builder::when(Value* condition, const std::function<void(Builder&)>& body) {
  Node* branch = node("prim::If", {condition}, {});
  Builder inner = within(branch->addBlock());
  branch->addBlock();
  body(inner);
}

void Builder::raise(const std::string& message) {
  node("prim::RaiseException", {message, std::string("builtins.RuntimeError")}, {});
}

Value* Builder::inlined(Graph& callee, const std::vector<Value*>& arguments) {
  const torch::jit::WithInsertPoint here(next_);
  return torch::jit::insertGraph(graph(), callee, arguments)[0];
}

Value* Builder::script(const char* source, const std::vector<Operand>& arguments) {
  const auto inputs = values(arguments);
  Node* previous = next_->prev();
  Value* result = inlined(*compiledSnippet(source), inputs);
  for (Node* added = previous->next(); added != next_; added = added->next()) {
    added->setScope(scope_);
    for (Block* block : added->blocks()) {
      for (Node* inner : allNodes(block)) inner->setScope(scope_);
    }
  }
  return result;
}

}  // namespace jitquant
