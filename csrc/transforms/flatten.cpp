#include "transforms/flatten.h"

#include <torch/csrc/jit/passes/shape_analysis.h>

#include "analysis/state.h"
#include "analysis/static_values.h"
#include "ir/builder.h"
#include "transforms/dispatch.h"
#include "transforms/encoder_padding.h"
#include "transforms/inference.h"
#include "transforms/porting.h"
#include "transforms/writes.h"

namespace jitquant {
namespace {

// Counts before inlining, so that a model that doubles at each level is refused at once.
class InlinedSize {
 public:
  size_t of(Graph& graph, size_t depth = 0) {
    if (depth > kMaxNesting) fail("calls are nested deeper than the limit of ", kMaxNesting, " levels");
    if (const auto found = sizes_.find(&graph); found != sizes_.end()) return found->second;
    size_t size = 0;
    for (Node* node : allNodes(graph)) {
      const auto* callee = calleeOf(node);
      size += callee ? 1 + of(*callee->graph(), depth + 1) : 1;
      check(size);
    }
    return sizes_[&graph] = size;
  }

  static void check(size_t size) {
    if (size > kMaxInlinedNodes) {
      fail("the module is too large: with its calls inlined it exceeds the size limit of ", kMaxInlinedNodes,
           " nodes");
    }
  }

 private:
  std::unordered_map<Graph*, size_t> sizes_;
};

std::string accessPath(Value* module) {
  Node* node = module->node();
  return node->kind() == prim::GetAttr ? joinPath(accessPath(node->input()), node->s(attr::name)) : "";
}

bool isPlainConstant(const IValue& value) {
  return value.isNone() || value.isBool() || value.isInt() || value.isDouble() || value.isString() ||
         value.isDevice();
}

bool mayBeNone(const Value* value) {
  return c10::NoneType::get()->isSubtypeOf(*value->type());
}

// One walk that inlines calls and resolves what is static, so that dead branches are never inlined.
class Specializer {
 public:
  Specializer(Program& program, StaticValues::Trust trust)
      : program_(program), statics_(program, trust), inlining_(trust == StaticValues::Trust::ImmutableOnly) {}

  // Returns whether a branch was resolved.
  bool run() {
    for (Method& method : program_.methods) {
      visit(method.graph->block(), Context{&method, scopeFor(method.owner)});
      removeDeadCode(*method.graph);
    }
    return resolvedBranch_;
  }

 private:
  struct Context {
    const Method* method;
    torch::jit::ScopePtr scope;
    size_t depth = 0;
    bool inProjection = false;
  };

  void visit(Block* block, Context context) {
    ++context.depth;
    visit(block->return_node(), block->return_node(), context);  // a block's nodes form a ring
  }

  // Visits the nodes between `previous` and `end`.
  void visit(Node* previous, Node* end, const Context& context) {
    if (context.depth > 2 * kMaxNesting)
      fail("calls and blocks are nested deeper than the limit of ", 2 * kMaxNesting, " levels");
    for (Node* node = previous->next(); node != end;) {
      Node* next = node->next();
      InlinedSize::check(++visited_);
      visit(node, context);
      node = next;
    }
  }

  // Runs `expand`, which replaces `node`, and visits what it inserted.
  void replace(Node* node, const Context& context, const std::function<void()>& expand) {
    Node* start = Builder::before(node).constant(IValue())->node();
    Node* end = node->next();
    expand();
    visit(start, end, context);
    start->destroy();
  }

  void visit(Node* node, const Context& context) {
    if (inlining_) node->setScope(context.scope);
    if (node->kind() == prim::Constant) return;
    if (node->kind() == prim::If) return visitBranch(node, context);
    if (node->kind() == prim::CallMethod || node->kind() == prim::CallFunction)
      return visitCall(node, context);
    if (node->kind() == prim::fork) return visitFork(node, context);
    for (Block* block : node->blocks()) visit(block, context);
    if (inlining_ && node->kind() == prim::GetAttr && !isModule(node->output()) &&
        statics_.module(node->input())) {
      node->setScope(scopeFor(accessPath(node->input())));  // so that a weight names its layer
    }
    if (!forwardKnownValues(node, context)) foldPlainOutputs(node);
  }

  void visitBranch(Node* node, const Context& context) {
    const auto condition = known(node->input());
    if (condition) {
      resolvedBranch_ = true;
      return replace(node, context, [&] { keepBranch(node, node->blocks()[condition->toBool() ? 0 : 1]); });
    }
    for (Block* arm : node->blocks()) visit(arm, context);
    for (size_t i = 0; i < node->outputs().size(); ++i) {
      Value* first = node->blocks()[0]->outputs()[i];
      Value* second = node->blocks()[1]->outputs()[i];
      // The arm that gives no value raises, or is not read.
      Value* only = first->node()->kind() == prim::Uninitialized    ? second
                    : second->node()->kind() == prim::Uninitialized ? first
                                                                    : nullptr;
      if (only && dominates(only->node(), node) && only->type()->isSubtypeOf(*node->output(i)->type())) {
        node->output(i)->replaceAllUsesWith(only);
        continue;
      }
      if (*first->type() != *node->output(i)->type()) continue;
      const auto constant = known(first);
      if (first == second) {
        node->output(i)->replaceAllUsesWith(first);
      } else if (constant && isPlainConstant(*constant) &&
                 statics_.identity(first) == statics_.identity(second)) {
        node->output(i)->replaceAllUsesWith(Builder::before(node).constant(*constant));
      }
    }
  }

  void visitCall(Node* call, Context context) {
    if (callsFunction(call, "torch.backends.mha.get_fastpath_enabled")) {
      // The fused attention ops hide their projections; the path beside them computes the same.
      call->output()->replaceAllUsesWith(Builder::before(call).constant(false));
      return call->destroy();
    }
    if (callsFunction(call, "torch.nn.functional.linear")) return replaceByLinear(call);
    context.inProjection = callsFunction(call, "torch.nn.functional._in_projection_packed");
    ++context.depth;

    torch::jit::GraphFunction* callee = calleeOf(call);
    if (call->kind() == prim::CallMethod && isModule(call->input(0))) {
      const auto receiver = statics_.module(call->input(0));
      if (!receiver) {
        if (canDispatch(call, statics_)) replace(call, context, [&] { dispatch(call, statics_); });
        return;
      }
      callee = &torch::jit::toGraphFunction(receiver->type()->getMethod(call->s(attr::name)));
      const std::string path = accessPath(call->input(0));
      context.scope = scopeFor(path);
      if (path.empty()) program_.callers[call->s(attr::name)].insert(context.method->path());
    }
    if (!callee) return;
    callee->ensure_defined();
    const auto body = withPaddingMadePlain(callee->graph());
    replace(call, context, [&] {
      const size_t skipped = call->kind() == prim::CallFunction ? 1 : 0;
      call->output()->replaceAllUsesWith(insertBefore(call, *body, call->inputs().slice(skipped)));
      call->destroy();
    });
  }

  static Value* insertBefore(Node* node, Graph& callee, c10::ArrayRef<Value*> inputs) {
    const torch::jit::WithInsertPoint here(node);
    return torch::jit::insertGraph(*node->owningGraph(), callee, inputs)[0];
  }

  // The body runs in the caller, and a fork that only returns the result provides the future.
  void visitFork(Node* fork, const Context& context) {
    const auto body = fork->g(attr::Subgraph);
    if (body->nodes().begin() == body->nodes().end()) return;
    replace(fork, context, [&] {
      Value* result = insertBefore(fork, *body, fork->inputs());
      auto identity = std::make_shared<Graph>();
      identity->registerOutput(identity->addInput()->setType(result->type()));
      fork->removeAllInputs();
      fork->addInput(result);
      fork->g_(attr::Subgraph, identity);
    });
  }

  std::optional<IValue> known(Value* value) {
    return statics_.isLate(value) ? std::nullopt : statics_.get(value);
  }

  bool forwardKnownValues(Node* node, const Context& context) {
    if (node->kind() == prim::unchecked_cast && node->input()->type()->isSubtypeOf(*node->output()->type())) {
      node->output()->replaceAllUsesWith(node->input());
      return true;
    }
    if (node->inputs().empty()) return false;
    Node* source = node->input(0)->node();
    if (source->kind() == prim::fork && is(node, "aten::wait") && source->inputs().size() == 1) {
      node->output()->replaceAllUsesWith(source->input());
      node->destroy();
      removeIfUnused(source);
      return true;
    }
    if (forwardTupleElements(node)) return true;
    if (!isAnyOf(node, {"aten::__is__", "aten::__isnot__"})) return false;
    const auto same = isSameObject(node->input(0), node->input(1), context);
    if (same)
      node->output()->replaceAllUsesWith(Builder::before(node).constant(*same == is(node, "aten::__is__")));
    return same.has_value();
  }

  static std::optional<bool> isSameObject(Value* a, Value* b, const Context& context) {
    // There, "q is k" only picks among equal ways to slice the weight. Taking one keeps one copy of it.
    if (context.inProjection && isTensor(a) && isTensor(b)) return false;
    if (a == b && isTensor(a)) return true;
    if ((a->mustBeNone() && !mayBeNone(b)) || (b->mustBeNone() && !mayBeNone(a))) return false;
    return std::nullopt;
  }

  void foldPlainOutputs(Node* node) {
    for (Value* output : node->outputs()) {
      if (!output->hasUses() || isTensor(output) || isModule(output) || !statics_.isStatic(output)) continue;
      const auto value = known(output);
      if (value && isPlainConstant(*value))
        output->replaceAllUsesWith(Builder::before(node).constant(*value));
    }
  }

  Program& program_;
  StaticValues statics_;
  bool inlining_;
  bool resolvedBranch_ = false;
  size_t visited_ = 0;
};

}  // namespace

size_t inlinedSize(Graph& graph) {
  return InlinedSize().of(graph);
}

void flatten(Program& program, Warnings& warnings) {
  checkSource(program, warnings);
  for (Method& method : program.methods) method.graph = withPaddingMadePlain(method.graph);
  InlinedSize sizes;
  for (Method& method : program.methods) sizes.of(*method.graph);

  program.state = assignableSlots(program.source);
  Specializer(program, StaticValues::Trust::ImmutableOnly).run();
  for (Method& method : program.methods) torch::jit::EraseShapeInformation(method.graph);
  moveToCpu(program, warnings);
  leaveMkldnn(program);
  unpackMobileOps(program);
  stopObserving(program, warnings);
  simplify(program);
  warnIfTracedInTraining(program, warnings);
}

void simplify(Program& program) {
  // A resolved branch can take a write with it, which makes more attributes static.
  do {
    for (Method& method : program.methods) privatizeWrites(*method.graph);
    program.state = findState(program);
  } while (Specializer(program, StaticValues::Trust::All).run());
}

}  // namespace jitquant
