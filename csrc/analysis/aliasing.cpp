#include "analysis/aliasing.h"

#include <torch/csrc/jit/runtime/operator.h>

#include "ir/marks.h"

namespace jitquant {
namespace {

using c10::TypeKind;

bool holdsTensors(const TypePtr& type) {
  switch (type->kind()) {
    case TypeKind::TensorType:
    case TypeKind::AnyType:
      return true;
    case TypeKind::ClassType:
    case TypeKind::InterfaceType:
      return !type->is_module();
    default:
      return std::ranges::any_of(type->containedTypes(), holdsTensors);
  }
}

bool isContainer(const TypePtr& type) {
  switch (type->kind()) {
    case TypeKind::ListType:
    case TypeKind::DictType:
    case TypeKind::AnyType:
      return true;
    case TypeKind::ClassType:
    case TypeKind::InterfaceType:
      return !type->is_module();
    default:
      return std::ranges::any_of(type->containedTypes(), isContainer);
  }
}

bool isDropout(Node* node) {
  return isAnyOf(
      node, {"aten::dropout", "aten::feature_dropout", "aten::alpha_dropout", "aten::feature_alpha_dropout"});
}

// These can return their input, though their schemas do not say so.
bool mayReturnInput(Node* node) {
  return isDropout(node) ||
         isAnyOf(node, {"aten::type_as", "aten::atleast_1d", "aten::atleast_2d", "aten::atleast_3d",
                        "aten::einsum", "aten::sum_to_size", "aten::_unsafe_view", "aten::to_dense",
                        "aten::conj_physical", "aten::_saturate_weight_to_fp16", "prim::data"});
}

// Arguments that are written, though the schema does not say so.
std::vector<Value*> hiddenWrites(Node* node) {
  if (is(node, "aten::_no_grad_embedding_renorm_") || is(node, "aten::_no_grad_fill_") ||
      isAnyOf(node, {"aten::_no_grad_zero_", "aten::_no_grad_normal_", "aten::_no_grad_uniform_"})) {
    return {node->input(0)};
  }
  Value* mean = argument(node, "running_mean");
  Value* updates =
      is(node, "aten::instance_norm") ? argument(node, "use_input_stats") : argument(node, "training");
  if (!mean || !updates || torch::jit::constant_as<bool>(updates) == false) return {};
  return {mean, argument(node, "running_var")};
}

bool callMayWrite(Node* call, int depth = 0) {
  const auto* callee = calleeOf(call);
  if (!callee || depth > 16) return true;
  return std::ranges::any_of(allNodes(*callee->graph()), [&](Node* node) {
    const bool isCall = node->kind() == prim::CallMethod || node->kind() == prim::CallFunction;
    return isCall ? callMayWrite(node, depth + 1) : isInPlace(node);
  });
}

bool comesFromOutside(Value* value) {
  Node* node = value->node();
  if (node->kind() == prim::Param) return node->owningBlock()->owningNode() == nullptr;
  return node->kind() == prim::Constant || (node->kind() == prim::GetAttr && isModule(node->input()));
}

// Whether `write` can run again on the same `value`.
bool loopsOver(Node* write, Value* value) {
  for (Node* outer = write->owningBlock()->owningNode(); outer; outer = outer->owningBlock()->owningNode()) {
    if (outer->kind() == prim::Loop)
      return value->node()->isBefore(outer) && value->node()->owningBlock() != outer->blocks()[0];
  }
  return false;
}

bool isQuantPairHalf(Node* node) {
  return isAnyOf(node, {"aten::quantize_per_tensor", "aten::quantize_per_channel", "aten::dequantize"});
}

}  // namespace

void Aliasing::forEachNearlyPrivate(Graph& graph, QuantPairs pairs, Visitor visit) {
  Aliasing(pairs, std::move(visit)).visit(graph.block());
}

Aliasing::Aliasing(Graph& graph, QuantPairs pairs) : pairs_(pairs) {
  visit(graph.block());
  summarize(graph);
}

void Aliasing::link(Value* source, Value* alias) {
  const bool containers = isContainer(source->type()) && isContainer(alias->type());
  if (!containers && !(holdsTensors(source->type()) && holdsTensors(alias->type()))) return;
  sources_[alias].push_back(source);
  aliases_[source].push_back(alias);
  if (containers) {  // what is put into one can be taken out of the other
    sources_[source].push_back(alias);
    aliases_[alias].push_back(source);
  }
}

void Aliasing::linkAll(c10::ArrayRef<Value*> sources, c10::ArrayRef<Value*> aliases) {
  for (Value* source : sources) {
    for (Value* alias : aliases) link(source, alias);
  }
}

void Aliasing::visit(Block* block) {
  for (Node* node : block->nodes()) visit(node);
}

void Aliasing::visit(Node* node) {
  if (isMarkedDeferred(node)) return;
  const Symbol kind = node->kind();
  if (kind == prim::If) {
    for (Block* arm : node->blocks()) {
      visit(arm);
      for (size_t i = 0; i < node->outputs().size(); ++i) link(arm->outputs()[i], node->output(i));
    }
  } else if (kind == prim::Loop) {
    Block* body = node->blocks()[0];
    const size_t carried = node->outputs().size();
    for (size_t i = 0; i < carried; ++i) link(node->input(i + 2), body->inputs()[i + 1]);
    visit(body);
    for (size_t i = 0; i < carried; ++i) {
      link(body->outputs()[i + 1], body->inputs()[i + 1]);
      link(body->inputs()[i + 1], node->output(i));
    }
  } else if (kind == prim::GetAttr && isModule(node->input())) {
    attributeReads_.push_back(node->output());
  } else if (kind == prim::SetAttr && isModule(node->input(0))) {
    assignedNames_.insert(node->s(attr::name));
    storedValues_.insert(node->input(1));
  } else if (kind == prim::SetAttr) {
    link(node->input(1), node->input(0));
    sharedWrites_.push_back({node, node->input(0), true});
  } else if (const c10::FunctionSchema* schema = kind.is_prim() ? nullptr : node->maybeSchema()) {
    visitOperator(node, *schema);
  } else {
    linkAll(node->inputs(), node->outputs());
    const bool isCall = kind == prim::CallMethod || kind == prim::CallFunction;
    if (isCall ? callMayWrite(node) : kind == prim::PythonOp) {
      for (Value* input : node->inputs()) sharedWrites_.push_back({node, input, false});
    }
  }
}

void Aliasing::visitOperator(Node* node, const c10::FunctionSchema& schema) {
  const bool transparent = pairs_ == QuantPairs::Transparent && isQuantPairHalf(node);
  if (transparent || mayReturnInput(node)) {
    link(node->input(is(node, "aten::einsum") ? 1 : 0), node->output(0));
    return;
  }
  // Which tensor an argument is can be asked, so that tensor must not be swapped for a copy.
  const bool asksIdentity = isAnyOf(node, {"aten::__is__", "aten::__isnot__"});
  if (asksIdentity && isTensor(node->input(0)) && isTensor(node->input(1))) {
    for (Value* input : node->inputs()) pin(input);
  }

  std::vector<Write> writes;
  const auto& arguments = schema.arguments();
  const bool undeclared = node->getOperator().aliasAnalysisKind() == c10::AliasAnalysisKind::CONSERVATIVE &&
                          !node->kind().is_aten();
  for (size_t i = 0; i < std::min(arguments.size(), node->inputs().size()); ++i) {
    const c10::AliasInfo* info = arguments[i].alias_info();
    if (!undeclared && !(info && info->isWrite())) continue;
    const bool tensorList = *arguments[i].type() == *c10::ListType::ofTensors();
    writes.push_back(
        {node, node->input(i), !undeclared && !tensorList && isContainer(node->input(i)->type())});
    if (writes.back().containerOnly) linkAll(node->inputs().slice(i + 1), {node->input(i)});
  }
  for (Value* target : hiddenWrites(node)) writes.push_back({node, target, false});

  const bool updatesSelf = writes.size() == 1 && writes[0].target == node->input(0) &&
                           isTensor(node->input(0)) && node->outputs().size() == 1 &&
                           schema.returns()[0].alias_info();
  if (updatesSelf && isPrivate(node)) {
    privateWrites_.push_back(writes[0]);
    privateOutputs_.insert(node->output());
  } else {
    sharedWrites_.insert(sharedWrites_.end(), writes.begin(), writes.end());
  }

  for (size_t out = 0; out < node->outputs().size(); ++out) {
    const bool declared = out < schema.returns().size() && schema.returns()[out].alias_info();
    for (size_t i = 0; i < node->inputs().size(); ++i) {
      const bool annotated = i < arguments.size() && arguments[i].alias_info();
      const bool viaContainer = !isTensor(node->output(out)) || (declared && !isTensor(node->input(i)));
      if (undeclared || (declared && annotated) || (viaContainer && !isInPlace(node))) {
        link(node->input(i), node->output(out));
      }
    }
  }
}

Value* Aliasing::sameTensorAs(Value* value) const {
  Node* node = value->node();
  if (privateOutputs_.contains(value) || node->inputs().empty()) return nullptr;
  const bool same = (pairs_ == QuantPairs::Transparent && isQuantPairHalf(node)) ||
                    (isDropout(node) && torch::jit::constant_as<bool>(node->input(2)) == false);
  return same ? node->input(0) : nullptr;
}

// Empty if anything but a plain later read of the same tensor could see the write.
std::optional<std::vector<Use>> Aliasing::laterReaders(Node* write) const {
  Value* target = write->input(0);
  const Values origins =
      reach({target}, sources_, [&](Value* from, Value*) { return !privateOutputs_.contains(from); });
  if (std::ranges::any_of(origins, [&](Value* v) { return comesFromOutside(v) || loopsOver(write, v); }))
    return std::nullopt;

  std::unordered_set<Value*> same;
  for (Value* value = target; value; value = sameTensorAs(value)) same.insert(value);

  std::vector<Use> laterUses;
  for (Value* alias : reach(origins, aliases_)) {
    if (storedValues_.contains(alias)) return std::nullopt;
    for (const Use& use : alias->uses()) {
      if (use.user == write || !use.user->isAfter(write)) continue;
      if (!same.contains(alias) || !dominates(write, use.user)) return std::nullopt;
      laterUses.push_back(use);
    }
  }
  return laterUses;
}

bool Aliasing::isPrivate(Node* write) const {
  const auto readers = laterReaders(write);
  if (!readers || readers->empty() || !visitor_) return readers && readers->empty();
  Value* result = write->output();
  while (
      pairs_ == QuantPairs::Transparent && soleUser(result) && isQuantPairHalf(soleUser(result)) &&
      std::ranges::all_of(*readers, [&](const Use& use) { return dominates(soleUser(result), use.user); })) {
    result = soleUser(result)->output();
  }
  visitor_({write, result, *readers});
  return true;
}

Aliasing::Values Aliasing::reach(Values seeds, const Edges& edges,
                                 const std::function<bool(Value*, Value*)>& follow) const {
  std::unordered_set<Value*> seen(seeds.begin(), seeds.end());
  for (size_t i = 0; i < seeds.size(); ++i) {
    const auto found = edges.find(seeds[i]);
    if (found == edges.end()) continue;
    for (Value* next : found->second) {
      if ((!follow || follow(seeds[i], next)) && seen.insert(next).second) seeds.push_back(next);
    }
  }
  return seeds;
}

Aliasing::Values Aliasing::changedBy(const std::vector<Write>& writes, bool stopAtPrivate) const {
  Values tensors, containers;
  for (const Write& write : writes) (write.containerOnly ? containers : tensors).push_back(write.target);
  tensors = reach(tensors, sources_,
                  [&](Value* from, Value*) { return !stopAtPrivate || !privateOutputs_.contains(from); });
  tensors = reach(tensors, aliases_);
  containers = reach(containers, sources_, [](Value*, Value* to) { return isContainer(to->type()); });
  tensors.insert(tensors.end(), containers.begin(), containers.end());
  return tensors;
}

void Aliasing::summarize(Graph& graph) {
  const auto record = [](Ids& ids, const Values& values) {
    for (Value* value : values) ids.insert(value->unique());
  };
  const Values stored = reach(Values(storedValues_.begin(), storedValues_.end()), sources_);
  record(stored_, stored);
  record(returned_, reach(graph.outputs().vec(), sources_));
  // The output of a private write is made by it, so only a later write changes that.
  Values targets;
  for (const Write& write : privateWrites_) targets.push_back(write.target);
  record(written_, reach(reach(targets, sources_), aliases_,
                         [&](Value*, Value* to) { return !privateOutputs_.contains(to); }));
  record(written_, changedBy(sharedWrites_, false));

  const Values changed = changedBy(sharedWrites_, true);
  record(pinned_, changed);
  std::unordered_set<std::string> stateNames = assignedNames_;
  bool writesOutside = false, reachesArguments = false;
  for (Value* value : changed) {
    if (!comesFromOutside(value) || !(holdsTensors(value->type()) || isContainer(value->type()))) continue;
    writesOutside |= holdsTensors(value->type());
    reachesArguments |= holdsTensors(value->type()) &&
                        (value->node()->kind() == prim::Param || isReturned(value) || !stored.empty());
    if (value->node()->kind() == prim::GetAttr) stateNames.insert(value->node()->s(attr::name));
  }
  if (!writesOutside) return;

  // The caller may pass one tensor twice, or pass back state that it was given.
  Values outside = stored;
  if (reachesArguments) outside.insert(outside.end(), graph.inputs().begin(), graph.inputs().end());
  for (Value* read : attributeReads_) {
    if (stateNames.contains(read->node()->s(attr::name))) outside.push_back(read);
  }
  record(pinned_, reach(outside, aliases_));
}

std::vector<Node*> Aliasing::writersOf(Value* value) const {
  const Values origins = reach({value}, sources_);
  const bool external = std::ranges::any_of(origins, comesFromOutside);
  const Values aliases = reach(origins, aliases_);
  const std::unordered_set<Value*> related(aliases.begin(), aliases.end());
  std::vector<Node*> writers;
  for (const Write& write : sharedWrites_) {
    if (write.containerOnly) continue;
    const bool alsoExternal =
        external && std::ranges::any_of(reach({write.target}, sources_), comesFromOutside);
    if (alsoExternal || related.contains(write.target)) writers.push_back(write.node);
  }
  return writers;
}

}  // namespace jitquant
