#include "compat/sites.h"

#include <deque>

#include "analysis/state.h"
#include "ir/builder.h"
#include "observe/observer.h"
#include "ops/table.h"
#include "transforms/dispatch.h"
#include "transforms/flatten.h"

namespace jitquant {
namespace {

bool isObserverSlot(const std::string& name, const TypePtr& type) {
  constexpr std::string_view kPrefix = "_observer_";
  const auto classType = type->cast<c10::ClassType>();
  return name.starts_with(kPrefix) && name.size() > kPrefix.size() &&
         name.find_first_not_of("0123456789", kPrefix.size()) == std::string::npos && classType &&
         classType->is_module() && classType->hasAttribute("dtype");
}

Role roleOf(Value* value, size_t depth = 0);

Role roleOf(const Use& use, size_t depth) {
  Node* user = use.user;
  if (const Op* op = opOf(user); op && op->rule == Rule::Weighted) {
    const bool isLookup = op->family == Family::Bag || op->family == Family::Embedding;
    if (isWeightUse(use)) return isLookup ? Role::Table : Role::Weight;
    return isLookup && use.offset <= 2 ? Role::Indices : Role::Activation;
  }
  if (callsFunction(user, "torch.nn.functional.embedding_bag")) {
    return use.offset == 2 ? Role::Table : use.offset <= 3 ? Role::Indices : Role::Activation;
  }
  if (isObserverCall(user)) return roleOf(user->output(), depth + 1);
  const auto* callee = calleeOf(user);
  return callee
             ? roleOf(callee->graph()->inputs()[use.offset - (user->kind() == prim::CallFunction)], depth + 1)
             : Role::Activation;
}

Role roleOf(Value* value, size_t depth) {
  Role role = Role::Activation;
  if (depth > kMaxNesting) return role;
  for (const Use& use : value->uses()) role = std::max(role, roleOf(use, depth));
  return role;
}

class SiteFinder {
 public:
  explicit SiteFinder(const Module& root) {
    std::set<const void*> seen;
    forEachModule(root, [&](const std::string& path, const Module& module) {
      if (seen.insert(module._ivalue().get()).second)
        instances_[module.type().get()].push_back({path, module});
    });
  }

  std::vector<ObservedClass> run(const c10::ClassTypePtr& root, const std::string& method) {
    reach(root, method);
    while (!pending_.empty()) {
      const auto [type, name] = pending_.front();
      pending_.pop_front();
      visit(type, name);
    }
    return std::move(classes_);
  }

 private:
  void reach(const c10::ClassTypePtr& type, const std::string& method) {
    if (instances_.contains(type.get()) && type->findMethod(method) &&
        reached_.emplace(type.get(), method).second) {
      pending_.emplace_back(type, method);
    }
  }

  // Which class stands behind an interface is known only from the instances.
  void reachCallee(Node* call, const c10::ClassTypePtr& caller) {
    Value* receiver = call->input(0);
    if (const auto type = receiver->type()->cast<c10::ClassType>()) return reach(type, call->s(attr::name));
    for (const Instance& instance : instances_.at(caller.get())) {
      const bool isChosen = receiver->node()->kind() == prim::ModuleContainerIndex;
      const auto module = moduleAt(isChosen ? receiver->node()->input(0) : receiver, instance.module);
      if (module && !isChosen) reach(module->type(), call->s(attr::name));
      if (!module || !isChosen) continue;
      for (const Module& child : module->children()) reach(child.type(), call->s(attr::name));
    }
  }

  void visit(const c10::ClassTypePtr& type, const std::string& name) {
    torch::jit::Function& function = type->getMethod(name);
    ObservedMethod observed{
        {name, torch::jit::toGraphFunction(function).graph()->copy(), function.getSchema()}, {}};
    for (Node* node : allNodes(*observed.method.graph)) {
      if (callsFunction(node, "torch.nn.functional.linear")) replaceByLinear(node);
    }
    for (Node* node : allNodes(*observed.method.graph)) {
      if (isObserverCall(node)) {
        observed.sites.push_back({node, node->input(0)->node()->s(attr::name), roleOf(node->output())});
      } else if (node->kind() == prim::CallMethod) {
        reachCallee(node, type);
      }
    }
    const auto [position, isNew] = positions_.try_emplace(type.get(), classes_.size());
    if (isNew) classes_.push_back({type, instances_.at(type.get()), {}});
    classes_[position->second].methods.push_back(std::move(observed));
  }

  std::unordered_map<const c10::ClassType*, std::vector<Instance>> instances_;
  std::unordered_map<const c10::ClassType*, size_t> positions_;
  std::set<std::pair<const c10::ClassType*, std::string>> reached_;
  std::deque<std::pair<c10::ClassTypePtr, std::string>> pending_;
  std::vector<ObservedClass> classes_;
};

std::optional<at::Tensor> attributeAt(Value* value, const Module& instance) {
  Node* node = value->node();
  const auto owner = node->kind() == prim::GetAttr ? moduleAt(node->input(), instance) : std::nullopt;
  const IValue found = owner ? owner->attr(node->s(attr::name)) : IValue();
  return found.isTensor() ? std::optional(found.toTensor()) : std::nullopt;
}

// Flattens a copy of the method that also returns each wanted value, in a list since it may lie in a branch.
void computeWeights(const ObservedMethod& method, const Module& instance,
                    std::vector<std::optional<at::Tensor>>& weights) {
  Program program(instance, {method.method});
  const auto graph = program.methods[0].graph = method.method.graph->copy();
  std::map<size_t, Value*> listsBySite;
  size_t index = 0;
  for (Node* node : allNodes(*graph)) {
    if (!isObserverCall(node)) continue;
    if (method.sites[index].role == Role::Weight || method.sites[index].role == Role::Table) {
      Value* list = listsBySite[index] = Builder::after(graph->param_node()).list(c10::TensorType::get(), {});
      Builder::before(node).call("aten::append", {list, node->input(1)}, list->type());
      graph->registerOutput(list);
    }
    ++index;
    node->output()->replaceAllUsesWith(node->input(1));
    node->destroy();
  }
  Warnings ignored;
  flatten(program, ignored);
  StaticValues statics(program);
  for (const auto& [site, list] : listsBySite) {
    for (const Use& use : list->uses()) {
      if (is(use.user, "aten::append")) weights[site] = statics.tensor(use.user->input(1));
    }
  }
}

}  // namespace

bool isObserverCall(Node* node) {
  if (node->kind() != prim::CallMethod || node->s(attr::name) != "forward" || node->inputs().size() != 2)
    return false;
  Node* read = node->input(0)->node();
  return read->kind() == prim::GetAttr && read->input() == node->owningGraph()->inputs()[0] &&
         isObserverSlot(read->s(attr::name), read->output()->type());
}

bool hasTorchObservers(const Module& root) {
  bool found = false;
  forEachModule(root, [&](const std::string&, const Module& module) {
    for (const auto& attribute : module.type()->getAttributes())
      found |= isObserverSlot(attribute.getName(), attribute.getType());
  });
  return found;
}

std::vector<ObservedClass> findSites(const Module& root, const std::string& method) {
  requireMethod(root, method);
  return SiteFinder(root).run(root.type(), method);
}

std::vector<std::optional<at::Tensor>> observedWeights(const ObservedMethod& method, const Module& instance) {
  std::vector<std::optional<at::Tensor>> weights;
  bool computed = false;
  for (const Site& site : method.sites) {
    const bool wanted = site.role == Role::Weight || site.role == Role::Table;
    weights.push_back(wanted ? attributeAt(site.call->input(1), instance) : std::nullopt);
    computed |= wanted && !weights.back();
  }
  if (computed) computeWeights(method, instance, weights);
  return weights;
}

}  // namespace jitquant
