#include "ir/program.h"

#include <torch/csrc/jit/python/update_graph_executor_opt.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

#include "ir/builder.h"
#include "ir/execution.h"

namespace jitquant {
namespace {

constexpr size_t kMaxModuleDepth = 200;

void visitModules(const std::string& path, const Module& module, size_t depth,
                  const std::function<void(const std::string&, const Module&)>& visit) {
  if (depth > kMaxModuleDepth)
    fail("submodules are nested deeper than the limit of ", kMaxModuleDepth, " levels");
  visit(path, module);
  const auto type = module.type();
  for (size_t slot = 0; slot < type->numAttributes(); ++slot) {
    const IValue value = slotValue(module, slot);
    if (value.isModule())
      visitModules(joinPath(path, type->getAttributeName(slot)), value.toModule(), depth + 1, visit);
  }
}

std::shared_ptr<Graph> takingRoot(Graph& graph, const Module& root, const std::string& owner) {
  auto result = std::make_shared<Graph>();
  for (Value* input : graph.inputs()) result->addInput()->copyMetadata(input);
  result->inputs()[0]->setType(root.type());
  Builder builder = Builder::atEnd(result->block());
  std::vector<Value*> arguments = result->inputs().vec();
  arguments[0] = builder.readPath(owner);
  result->registerOutput(builder.inlined(graph, arguments));
  return result;
}

}  // namespace

Program::Program(const Module& module, const std::vector<std::string>& callable) : source(module) {
  const auto take = [&](const Module& owner, const std::string& path) {
    for (Method& method : methodsOf(*owner.type())) {
      // They describe the attributes of the source, which the result does not have.
      if (method.name == "__getstate__" || method.name == "__setstate__") continue;
      if (!path.empty() && method.kind == Method::Kind::Plain && isPrivateName(method.name)) continue;
      method.graph = path.empty() ? method.graph->copy() : takingRoot(*method.graph, module, path);
      method.owner = path;
      methods.push_back(std::move(method));
    }
  };
  take(module, "");
  for (const std::string& path : callable) take(*findSubmodule(module, path), path);
}

Method& Program::method(const std::string& name) {
  requireMethod(source, name);
  return *std::ranges::find(methods, name, &Method::name);
}

std::vector<Method> methodsOf(const c10::ClassType& type) {
  std::vector<Method> methods;
  const auto add = [&](const std::vector<torch::jit::Function*>& functions, Method::Kind kind) {
    for (torch::jit::Function* function : functions) {
      function->ensure_defined();
      methods.push_back(
          {function->name(), torch::jit::toGraphFunction(*function).graph(), function->getSchema(), kind});
    }
  };
  add(type.methods(), Method::Kind::Plain);
  add(type.getForwardPreHooks(), Method::Kind::PreHook);
  add(type.getForwardHooks(), Method::Kind::Hook);
  return methods;
}

void addMethod(Module& module, const Method& method) {
  const auto type = module.type();
  const auto unit = module._ivalue()->compilation_unit();
  c10::QualifiedName name(*type->name(), method.name);
  // A hook can be registered twice.
  while (unit->find_function(name)) name = c10::QualifiedName(unit->mangle(*type->name()), method.name);
  torch::jit::Function* function = unit->create_function(name, method.graph);

  std::vector<c10::Argument> arguments = method.schema.arguments();
  arguments[0] = arguments[0].cloneWithType(type);
  function->setSchema(c10::FunctionSchema(method.name, "", arguments, method.schema.returns()));
  switch (method.kind) {
    case Method::Kind::Plain:
      return type->addMethod(function);
    case Method::Kind::PreHook:
      return type->addForwardPreHook(function);
    case Method::Kind::Hook:
      return type->addForwardHook(function);
  }
}

std::shared_ptr<Graph> overwriteMethod(const c10::ClassType& type, const std::string& name, Graph& graph) {
  auto& function = torch::jit::toGraphFunction(type.getMethod(name));
  const std::shared_ptr<Graph> target = function.graph();
  target->block()->removeAllOutputs();
  while (target->nodes().begin() != target->nodes().end()) target->return_node()->prev()->destroy();
  target->setInsertPoint(target->block());
  target->registerOutput(torch::jit::insertGraph(*target, graph, target->inputs())[0]);
  function.clear_optimized_graphs();
  return target;
}

void recompileMethod(const c10::ClassType& type, const std::string& name) {
  auto& function = torch::jit::toGraphFunction(type.getMethod(name));
  function.clear_optimized_graphs();
  function.get_executor() = torch::jit::GraphExecutor(function.optimized_graph(), name);
}

c10::FunctionSchema schemaOf(const Graph& graph) {
  std::vector<c10::Argument> arguments, returns;
  for (const Value* input : graph.inputs()) arguments.emplace_back(input->debugNameBase(), input->type());
  for (const Value* output : graph.outputs()) returns.emplace_back("", output->type());
  return {"", "", std::move(arguments), std::move(returns)};
}

bool isPrivateName(const std::string& name) {
  return name.starts_with('_') && !name.ends_with("__");
}

void requireMethod(const Module& module, const std::string& name) {
  if (module.find_method(name)) return;
  std::vector<std::string> names;
  for (const auto* method : module.type()->methods()) names.push_back(method->name());
  fail("the root module (", module.type()->name()->name(), ") has no method '", name, "'; ",
       names.empty() ? "it has no compiled methods" : "its methods are: " + c10::Join(", ", names));
}

void forEachModule(const Module& root, const std::function<void(const std::string&, const Module&)>& visit) {
  visitModules("", root, 0, visit);
}

void forEachSlot(
    const Module& root,
    const std::function<void(const std::string&, const Module&, const Slot&, const IValue&)>& visit) {
  forEachModule(root, [&](const std::string& path, const Module& module) {
    const auto type = module.type();
    for (size_t i = 0; i < type->numAttributes(); ++i) {
      const std::string& name = type->getAttributeName(i);
      visit(joinPath(path, name), module, {module._ivalue().get(), name}, slotValue(module, i));
    }
  });
}

IValue slotValue(const Module& module, size_t slot) {
  const auto& slots = module._ivalue()->slots();
  return slot < slots.size() ? slots[slot] : IValue();
}

std::optional<std::pair<Module, std::string>> findAttribute(const Module& root, const std::string& path) {
  if (root.type()->hasAttribute(path)) return std::pair{root, path};
  const size_t dot = path.find('.');
  if (dot == std::string::npos || !root.type()->hasAttribute(path.substr(0, dot))) return std::nullopt;
  const IValue child = root.attr(path.substr(0, dot));
  return child.isModule() ? findAttribute(child.toModule(), path.substr(dot + 1)) : std::nullopt;
}

std::optional<Module> findSubmodule(const Module& root, const std::string& path) {
  if (path.empty()) return root;
  const auto found = findAttribute(root, path);
  const IValue value = found ? found->first.attr(found->second) : IValue();
  return value.isModule() ? std::optional(value.toModule()) : std::nullopt;
}

std::optional<Slot> slotOf(Node* access, const Module& root) {
  const bool isAccess = access->kind() == prim::GetAttr || access->kind() == prim::SetAttr;
  const auto owner = isAccess ? moduleAt(access->input(0), root) : std::nullopt;
  return owner ? std::optional(Slot{owner->_ivalue().get(), access->s(attr::name)}) : std::nullopt;
}

std::optional<IValue> storedValue(Value* value, const Module& root) {
  const auto slot = slotOf(value->node(), root);
  return slot ? std::optional(slot->first->getAttr(slot->second)) : torch::jit::toIValue(value);
}

std::optional<Module> moduleAt(Value* value, const Module& root) {
  if (value == value->owningGraph()->inputs()[0]) return root;
  Node* node = value->node();
  if (node->kind() != prim::GetAttr || !isModule(value)) return std::nullopt;
  const auto owner = moduleAt(node->input(), root);
  const auto slot = owner ? owner->type()->findAttributeSlot(node->s(attr::name)) : std::nullopt;
  const IValue child = slot ? slotValue(*owner, *slot) : IValue();
  return child.isModule() ? std::optional(child.toModule()) : std::nullopt;
}

bool isUsedAsValue(Value* module) {
  return std::ranges::any_of(module->uses(), [](const Use& use) {
    return use.offset != 0 || (use.user->kind() != prim::GetAttr && use.user->kind() != prim::SetAttr);
  });
}

IValue callOnce(const Module& module, const std::string& method, std::vector<IValue> arguments) {
  keepInlined(module.get_method(method).function());
  const torch::jit::GraphOptimizerEnabledGuard plain(false);
  return module.get_method(method)(std::move(arguments));
}

}  // namespace jitquant
