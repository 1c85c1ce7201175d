#include "ir/graph.h"

#include <torch/csrc/jit/passes/dead_code_elimination.h>

namespace jitquant {
namespace {

void collectNodes(Block* block, std::vector<Node*>& nodes) {
  for (Node* node : block->nodes()) {
    nodes.push_back(node);
    for (Block* inner : node->blocks()) collectNodes(inner, nodes);
  }
}

}  // namespace

std::string gist(const std::exception& error) {
  const auto* torchError = dynamic_cast<const c10::Error*>(&error);
  std::string text = torchError ? torchError->what_without_backtrace() : error.what();
  text.erase(text.find_last_not_of(" \n") + 1);
  if (text.find("Traceback of TorchScript") != std::string::npos) return text.substr(text.rfind('\n') + 1);
  text.erase(0, text.find_first_not_of(" \n"));
  return text.substr(0, text.find('\n'));
}

std::vector<Node*> allNodes(Block* block) {
  std::vector<Node*> nodes;
  collectNodes(block, nodes);
  return nodes;
}

bool is(const Node* node, std::string_view kind) {
  return node->kind().toQualString() == kind;
}

bool isAnyOf(const Node* node, std::initializer_list<std::string_view> kinds) {
  return std::ranges::find(kinds, std::string_view(node->kind().toQualString())) != kinds.end();
}

bool isTensor(const Value* value) {
  return value->type()->kind() == c10::TypeKind::TensorType;
}

bool isModule(const Value* value) {
  return value->type()->is_module();
}

bool isInPlace(Node* node) {
  const c10::FunctionSchema* schema = node->maybeSchema();
  return schema && schema->is_mutable();
}

Node* soleUser(Value* value) {
  return value->uses().size() == 1 ? value->uses()[0].user : nullptr;
}

Value* branchOutputOf(const Use& use) {
  Node* owner = use.user->kind() == prim::Return ? use.user->owningBlock()->owningNode() : nullptr;
  return owner && owner->kind() == prim::If ? owner->output(use.offset) : nullptr;
}

bool dominates(Node* definition, Node* user) {
  while (user && user->owningBlock() != definition->owningBlock()) user = user->owningBlock()->owningNode();
  return user && user != definition && (definition->kind() == prim::Param || definition->isBefore(user));
}

Value* argument(Node* node, std::string_view name) {
  const c10::FunctionSchema* schema = node->maybeSchema();
  const auto index = schema ? schema->argumentIndexWithName(name) : std::nullopt;
  return index ? node->input(*index) : nullptr;
}

torch::jit::GraphFunction* calleeOf(Node* call) {
  torch::jit::Function* function = nullptr;
  if (call->kind() == prim::CallFunction) {
    function = call->input(0)->type()->expectRef<c10::FunctionType>().function();
  } else if (call->kind() == prim::CallMethod) {
    if (auto type = call->input(0)->type()->cast<c10::ClassType>()) {
      function = type->findMethod(call->s(attr::name));
    }
  }
  return function ? torch::jit::tryToGraphFunction(*function) : nullptr;
}

bool callsFunction(Node* call, std::string_view qualifiedName) {
  if (call->kind() != prim::CallFunction) return false;
  std::string name;
  for (const auto& atom :
       call->input(0)->type()->expectRef<c10::FunctionType>().function()->qualname().atoms()) {
    if (atom != "__torch__" && !atom.starts_with("___torch_mangle_")) name = joinPath(name, atom);
  }
  return name == qualifiedName;
}

std::string pathOf(Node* node) {
  const auto scope = node->scope();
  return !scope || scope->isBlank() ? "" : scope->name().toUnqualString();
}

std::string ownerPathOf(Value* value) {
  Node* node = value->node();
  while (node->kind() != prim::GetAttr && !node->inputs().empty()) node = node->input(0)->node();
  return pathOf(node);
}

torch::jit::ScopePtr scopeFor(const std::string& path) {
  auto root = c10::make_intrusive<torch::jit::Scope>();
  return path.empty() ? root : root->push(Symbol::scope(path));
}

std::string joinPath(const std::string& parent, const std::string& child) {
  return parent.empty() ? child : parent + "." + child;
}

std::string parentPath(const std::string& path) {
  const size_t dot = path.rfind('.');
  return dot == std::string::npos ? "" : path.substr(0, dot);
}

std::string describePath(const std::string& path) {
  return path.empty() ? "the root module" : "module '" + path + "'";
}

std::string functionalName(Node* node) {
  std::string name = node->kind().toQualString();
  if (name.ends_with('_') && !name.ends_with("__")) name.pop_back();
  return name;
}

Node* makeFunctional(Node* node) {
  return isInPlace(node) ? changeKind(node, functionalName(node)) : node;
}

Node* changeKind(Node* node, const std::string& kind) {
  Node* twin = node->replaceWithNewSymbol(Symbol::fromQualString(kind));
  twin->setScope(node->scope());
  node->destroy();
  return twin;
}

void keepBranch(Node* branch, Block* arm) {
  while (arm->nodes().begin() != arm->nodes().end()) arm->nodes().front()->moveBefore(branch);
  for (size_t i = 0; i < branch->outputs().size(); ++i)
    branch->output(i)->replaceAllUsesWith(arm->outputs()[i]);
  branch->destroy();
}

void removeDeadCode(Graph& graph) {
  torch::jit::EliminateDeadCode(graph.block());
}

void removeIfUnused(Node* node) {
  if (!node->hasUses()) node->destroy();
}

Value* interpose(Value* value, const std::function<Value*()>& make) {
  const std::vector<Use> uses = value->uses();
  Value* result = make();
  for (const Use& use : uses) use.user->replaceInput(use.offset, result);
  return result;
}

void replaceNode(Node* node, Value* value) {
  node->output()->replaceAllUsesWith(value);
  node->destroy();
}

bool forwardTupleElements(Node* reader) {
  if (reader->kind() != prim::TupleUnpack && reader->kind() != prim::TupleIndex) return false;
  Node* tuple = reader->input(0)->node();
  if (tuple->kind() != prim::TupleConstruct) return false;
  const auto first =
      reader->kind() == prim::TupleIndex ? torch::jit::constant_as<int64_t>(reader->input(1)) : 0;
  if (!first || *first < 0 || *first >= std::ssize(tuple->inputs())) return false;
  for (Value* output : reader->outputs()) output->replaceAllUsesWith(tuple->input(*first + output->offset()));
  return true;
}

}  // namespace jitquant
