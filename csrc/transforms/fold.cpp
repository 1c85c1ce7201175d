#include "transforms/fold.h"

#include <ranges>

#include "analysis/aliasing.h"
#include "ir/builder.h"
#include "ir/marks.h"

namespace jitquant {
namespace {

constexpr size_t kSmallTensorBytes = 4096;

bool canBeConstant(const IValue& value) {
  if (value.isTensor()) return value.toTensor().defined() && value.toTensor().layout() == at::kStrided;
  return value.isNone() || value.isBool() || value.isInt() || value.isDouble() || value.isString() ||
         value.isDevice() || value.isIntList() || value.isDoubleList() || value.isCustomClass();
}

// Whether a tensor is made from much less than it holds, as a mask from a size is.
bool wouldGrowFile(Value* value, StaticValues& statics) {
  Node* node = value->node();
  if (!isTensor(value) || node->kind() == prim::GetAttr || is(node, "aten::__getitem__")) return false;
  if (packingVariant(node)) return false;
  size_t sourceBytes = kSmallTensorBytes;
  std::vector<Value*> pending{value};
  std::unordered_set<Value*> seen;
  while (!pending.empty()) {
    Value* next = pending.back();
    pending.pop_back();
    if (!seen.insert(next).second) continue;
    if (next->node()->kind() == prim::GetAttr || next->node()->kind() == prim::Constant) {
      if (const auto tensor = statics.tensor(next); tensor && !tensor->is_sparse())
        sourceBytes += tensor->nbytes();
    } else {
      pending.insert(pending.end(), next->node()->inputs().begin(), next->node()->inputs().end());
    }
  }
  const auto result = statics.tensor(value);
  return result && !result->is_sparse() && result->nbytes() > sourceBytes;
}

// The static tensors that ops on other values read, and that are still computed at each call.
void foldWithinBudget(Program& program, const std::set<Slot>& kept, size_t spareBytes, StaticValues& statics,
                      Folder& folder) {
  std::vector<std::pair<size_t, Value*>> candidates;
  for (Method& method : program.methods) {
    const Aliasing aliasing(*method.graph);
    std::unordered_set<Value*> fromKept;
    for (Node* node : allNodes(*method.graph)) {
      const auto slot = node->kind() == prim::GetAttr ? slotOf(node, program.source) : std::nullopt;
      // A lookup holds no copy of its index.
      const bool isLookup =
          isAnyOf(node, {"aten::index", "aten::index_select", "aten::gather", "aten::embedding"});
      if ((slot && kept.contains(*slot)) ||
          std::ranges::any_of(isLookup ? node->inputs().slice(0, 1) : node->inputs(),
                              [&](Value* input) { return fromKept.contains(input); }))
        fromKept.insert(node->outputs().begin(), node->outputs().end());
      if (node->outputs().size() != 1 || node->kind() == prim::Constant || node->kind() == prim::GetAttr)
        continue;
      Value* value = node->output();
      const auto isComputedAtEachCall = [&](const Use& use) {
        return use.user->outputs().empty() || !statics.isStatic(use.user->output(0));
      };
      if (!isTensor(value) || !statics.isStatic(value) || aliasing.isReturned(value) ||
          fromKept.contains(value) || std::ranges::none_of(value->uses(), isComputedAtEachCall))
        continue;
      if (const auto tensor = statics.tensor(value); tensor && tensor->has_storage())
        candidates.emplace_back(tensor->storage().nbytes(), value);
    }
  }
  std::ranges::stable_sort(candidates, {}, &std::pair<size_t, Value*>::first);
  std::unordered_set<size_t> paid;  // equal computations share one constant
  for (const auto& [bytes, value] : candidates) {
    if (!paid.contains(*statics.identity(value))) {
      if (bytes > spareBytes) continue;
      spareBytes -= bytes;
      paid.insert(*statics.identity(value));
    }
    folder.fold(value);
  }
  for (Method& method : program.methods) removeDeadCode(*method.graph);
}

}  // namespace

Value* Folder::fold(Value* value) {
  if (value->node()->kind() == prim::Constant) return value;
  const auto identity = statics_.identity(value);
  if (!identity || statics_.isLate(value)) return nullptr;
  auto found = results_.find(*identity);
  if (found == results_.end()) {
    auto result = statics_.get(value);
    if (!result) return nullptr;
    if (result->isTensor() && result->toTensor().requires_grad()) result = result->toTensor().detach();
    found = results_.emplace(*identity, *result).first;
  }
  if (!canBeConstant(found->second)) return nullptr;
  Value* constant = Builder::before(value->node()).constant(found->second);
  constant->node()->setScope(scopeFor(ownerPathOf(value)));
  if (value->hasDebugName()) constant->setDebugName(value->debugNameBase());
  value->replaceAllUsesWith(constant);
  return constant;
}

void foldConstants(Program& program, const std::vector<std::string>& kept, size_t spareBytes) {
  std::set<Slot> large;
  for (const std::string& path : kept) {
    const auto [owner, name] = *findAttribute(program.source, path);
    const IValue value = owner.attr(name);
    if (value.isTensor() && value.toTensor().has_storage() && value.toTensor().nbytes() > kSmallTensorBytes)
      large.emplace(owner._ivalue().get(), name);
  }
  StaticValues statics(program);
  Folder folder(statics);
  for (Method& method : program.methods) {
    const Aliasing aliasing(*method.graph);
    const auto nodes = allNodes(*method.graph);
    // Backwards, so that only the last step of a static computation becomes a constant.
    for (Node* node : nodes | std::views::reverse) {
      if (const auto slot = large.empty() ? std::nullopt : slotOf(node, program.source);
          slot && large.contains(*slot))
        continue;
      bool isStatic = !node->outputs().empty();
      for (Value* output : node->outputs()) {
        isStatic &= statics.isStatic(output);
        if (!isStatic || !output->hasUses() || isModule(output)) continue;
        const bool isMutable = !output->type()->isSubtypeOf(*c10::NumberType::get());
        if ((isMutable && aliasing.isReturned(output)) || wouldGrowFile(output, statics)) continue;
        folder.fold(output);
      }
      if (isStatic) removeIfUnused(node);
    }
    removeDeadCode(*method.graph);
  }
  if (spareBytes > 0) foldWithinBudget(program, large, spareBytes, statics, folder);
}

}  // namespace jitquant
