#include "profiling/inline_calls.h"

#include "transforms/flatten.h"

namespace jitquant {
namespace {

// The path of a submodule that is read from the root, or nothing if the module is chosen at run time.
std::optional<std::string> pathFromRoot(Value* module) {
  if (module == module->owningGraph()->inputs()[0]) return "";
  Node* node = module->node();
  const auto parent = node->kind() == prim::GetAttr ? pathFromRoot(node->input()) : std::nullopt;
  return parent ? std::optional(joinPath(*parent, node->s(attr::name))) : std::nullopt;
}

// A graph that is flat already may still know its modules: from flatten, or from the tracer.
std::string ownPathOf(Node* node) {
  constexpr std::string_view kTracedRoot = "__module.";
  const std::string path = pathOf(node);
  return path.starts_with(kTracedRoot) ? path.substr(kTracedRoot.size()) : path;
}

void inlineBetween(Node* previous, Node* end, const std::string& path);

// Returns the result of the copy of `body` that now stands before `node`.
Value* insertBody(Node* node, Graph& body, c10::ArrayRef<Value*> arguments, const std::string& path) {
  Node* previous = node->prev();
  {
    const torch::jit::WithInsertPoint here(node);
    // Held by the node, as inlining the body's own calls may replace it.
    node->addInput(torch::jit::insertGraph(*node->owningGraph(), body, arguments)[0]);
  }
  inlineBetween(previous, node, path);
  return node->inputs().back();
}

void inlineNode(Node* node, const std::string& path) {
  node->setScope(scopeFor(path.empty() ? ownPathOf(node) : path));
  for (Block* block : node->blocks()) inlineBetween(block->return_node(), block->return_node(), path);
  if (node->kind() == prim::fork) {
    Value* result = insertBody(node, *node->g(attr::Subgraph), node->inputs(), path);
    auto identity = std::make_shared<Graph>();
    identity->registerOutput(identity->addInput()->setType(result->type()));
    node->removeAllInputs();
    node->addInput(result);
    node->g_(attr::Subgraph, identity);
  } else if (torch::jit::GraphFunction* callee = calleeOf(node)) {
    const bool isMethod = node->kind() == prim::CallMethod;
    const auto owner = isMethod && isModule(node->input(0)) ? pathFromRoot(node->input(0)) : std::nullopt;
    callee->ensure_defined();
    replaceNode(node, insertBody(node, *callee->graph(), node->inputs().slice(isMethod ? 0 : 1),
                                 owner.value_or(path)));
  }
}

// A block's nodes form a ring through its return node.
void inlineBetween(Node* previous, Node* end, const std::string& path) {
  for (Node* node = previous->next(); node != end;) inlineNode(std::exchange(node, node->next()), path);
}

}  // namespace

void inlineCalls(Method& method) {
  inlinedSize(*method.graph);  // refuses a graph past the limits
  Node* end = method.graph->return_node();
  inlineBetween(end, end, method.owner);
}

}  // namespace jitquant
