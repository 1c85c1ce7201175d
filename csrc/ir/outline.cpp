#include "ir/outline.h"

#include "ir/builder.h"

namespace jitquant {
namespace {

constexpr size_t kMostLoadCost = 300'000;  // statements times local variables; about 10 MB
constexpr size_t kMostStatements = 200;    // of a branch that moves whole

bool isStatement(const Node* node) {
  return node->kind() != prim::Constant && node->kind() != prim::Uninitialized;
}

// Whether the node is in an arm, and makes more than that arm's result.
bool definesLocal(Node* node) {
  const Node* owner = node->owningBlock()->owningNode();
  return owner && owner->kind() == prim::If && isStatement(node) &&
         (node->outputs().size() != 1 || soleUser(node->output()) != node->owningBlock()->return_node());
}

// The node, and all in its blocks.
std::vector<Node*> withInnerNodes(Node* node) {
  std::vector<Node*> nodes{node};
  for (Block* block : node->blocks()) std::ranges::copy(allNodes(block), std::back_inserter(nodes));
  return nodes;
}

// Code that uses objects stays in its method, or its file and that of their class would import each other.
bool canMove(Node* node) {
  const auto holdsObjects = [](const Value* value) {
    return value->type()->kind() != c10::TypeKind::FunctionType && isScriptClass(value->type());
  };
  return std::ranges::none_of(withInnerNodes(node), [&](Node* part) {
    return part->kind() == prim::PythonOp || part->hasAttribute(attr::Subgraph) ||
           std::ranges::any_of(part->inputs(), holdsObjects) ||
           std::ranges::any_of(part->outputs(), holdsObjects);
  });
}

// These are written out in a function. Other constants, such as weights and scales, are its arguments.
bool isLiteral(const Value* value) {
  using enum c10::TypeKind;
  const c10::TypeKind kind = value->type()->kind();
  const bool plain =
      kind == NoneType || kind == BoolType || kind == IntType || kind == StringType || kind == FunctionType;
  return value->node()->kind() == prim::Uninitialized || (value->node()->kind() == prim::Constant && plain);
}

class Outliner {
 public:
  explicit Outliner(torch::jit::CompilationUnit& unit) : unit_(unit) {}

  void visit(Block* block) {
    for (Node* node : std::vector(block->nodes().begin(), block->nodes().end())) {
      if (node->blocks().empty()) continue;
      const bool isBranch = node->kind() == prim::If;
      const std::vector<Node*> parts = withInnerNodes(node);
      if (isBranch && parts.size() <= kMostStatements && canMove(node)) {
        if (std::ranges::any_of(parts | std::views::drop(1), definesLocal)) outline({node});
        continue;
      }
      for (Block* inner : node->blocks()) {
        visit(inner);
        if (isBranch) outlineStretches(inner);
      }
    }
  }

 private:
  // At the top level of a function, the arm's variables cost nothing.
  void outlineStretches(Block* arm) {
    std::vector<std::vector<Node*>> stretches(1);
    for (Node* node : arm->nodes()) {
      if (!canMove(node)) {
        stretches.emplace_back();
      } else if (isStatement(node)) {
        stretches.back().push_back(node);
      }
    }
    for (const std::vector<Node*>& stretch : stretches) {
      if (stretch.size() > 1) outline(stretch);
    }
  }

  // Replaces statements that follow one another by a call.
  void outline(const std::vector<Node*>& statements) {
    std::unordered_set<const Node*> moving;
    for (Node* statement : statements) {
      for (Node* part : withInnerNodes(statement)) {
        if (part->kind() == prim::Constant && !isLiteral(part->output())) part->moveBefore(statement);
        moving.insert(part);
        for (Block* block : part->blocks()) moving.insert(block->return_node());
      }
    }

    const auto body = std::make_shared<Graph>();
    std::vector<Value*> arguments, results;
    std::unordered_map<Value*, Value*> copies;
    const auto copyOf = [&](Value* value) {
      Value*& copy = copies[value];
      if (copy) return copy;
      if (isLiteral(value)) return copy = body->prependNode(body->createClone(value->node(), {}))->output();
      arguments.push_back(value);
      return copy = body->addInput()->setType(value->type());
    };
    std::vector<Value*> returned;
    for (Node* statement : statements) {
      Node* copy = body->appendNode(body->createClone(statement, copyOf));
      for (Value* output : statement->outputs()) {
        copies[output] = copy->output(output->offset());
        if (std::ranges::all_of(output->uses(), [&](const Use& use) { return moving.contains(use.user); }))
          continue;
        results.push_back(output);
        returned.push_back(copies[output]);
      }
    }
    body->registerOutput(returned.size() == 1 ? returned[0]
                         : returned.empty()   ? Builder::atEnd(body->block()).constant(IValue())
                                              : body->appendNode(body->createTuple(returned))->output());

    Builder builder = Builder::after(statements.back());
    Value* result = insertCall(builder, functionFor(body), arguments);
    const std::vector<Value*> parts =
        results.size() < 2
            ? std::vector{result}
            : builder.insert(result->owningGraph()->createTupleUnpack(result))->outputs().vec();
    for (size_t i = 0; i < results.size(); ++i) results[i]->replaceAllUsesWith(parts[i]);
    for (Node* statement : statements | std::views::reverse) statement->destroy();
  }

  static Value* insertCall(Builder& builder, torch::jit::Function* function,
                           const std::vector<Value*>& arguments) {
    Node* callee = builder.node("prim::Constant", {}, {c10::FunctionType::create(function)});
    std::vector<Operand> inputs{callee->s_(attr::name, function->name())->output()};
    inputs.insert(inputs.end(), arguments.begin(), arguments.end());
    return builder.call("prim::CallFunction", inputs, function->getSchema().returns()[0].type());
  }

  torch::jit::Function* functionFor(const std::shared_ptr<Graph>& body) {
    const auto noScope = scopeFor("");
    for (Node* node : allNodes(*body)) {
      node->setScope(noScope);
      for (Value* output : node->outputs()) output->setDebugName("");
      for (Block* block : node->blocks()) {
        for (Value* input : block->inputs()) input->setDebugName("");
      }
    }
    const std::string name = c10::str("branch_", functions_.size());
    torch::jit::Function*& function = functions_[body->toString(/*print_source_locations=*/false)];
    if (!function) function = unit_.create_function(c10::str("__torch__.jitquant.", name, ".", name), body);
    return function;
  }

  torch::jit::CompilationUnit& unit_;
  std::unordered_map<std::string, torch::jit::Function*> functions_;  // by their text
};

}  // namespace

bool isScriptClass(const TypePtr& type) {
  if (const auto classType = type->cast<c10::ClassType>()) {
    return !classType->name()->qualifiedName().starts_with("__torch__.torch.classes.");
  }
  return type->kind() == c10::TypeKind::FunctionType ||
         std::ranges::any_of(type->containedTypes(), isScriptClass);
}

void outlineBranches(const std::vector<Graph*>& graphs, torch::jit::CompilationUnit& unit) {
  size_t statements = 0, locals = 0;
  for (Graph* graph : graphs) {
    for (Node* node : allNodes(*graph)) {
      statements += isStatement(node);
      locals += definesLocal(node);
    }
  }
  if (statements * locals <= kMostLoadCost) return;
  Outliner outliner(unit);
  for (Graph* graph : graphs) outliner.visit(graph->block());
}

}  // namespace jitquant
