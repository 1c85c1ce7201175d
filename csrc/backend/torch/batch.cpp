#include "backend/torch/batch.h"

#include "ops/table.h"

namespace jitquant {
namespace {

constexpr const char* kAdd = "def f(x: Tensor):\n    return x.unsqueeze(0)";
// Contiguous, since a channels-last tensor gets a stride that pools misread when its batch comes back.
constexpr const char* kRemove = "def f(y: Tensor):\n    return y.squeeze(0).contiguous()";

Value* operandOf(Value* checked) {
  return checked->node()->blocks()[1]->outputs()[0];
}

}  // namespace

Value* BatchChecks::around(Builder& builder, Value* input, int64_t rank,
                           const std::function<Value*(Value*)>& kernel) {
  Value* unbatched = builder.call(
      "aten::eq", {builder.call("aten::dim", {input}, c10::IntType::get()), rank - 1}, c10::BoolType::get());
  const auto check = [&](Check::Action action, Value* value) {
    const char* source = action == Check::Action::Adds ? kAdd : kRemove;
    Value* result = builder.select(
        unbatched, [&](Builder& arm) { return arm.script(source, {value}); },
        [&](Builder&) { return value; });
    byResult_.emplace(result->unique(), Check{action, rank});
    return result->setType(c10::TensorType::get());
  };
  return check(Check::Action::Removes, kernel(check(Check::Action::Adds, input)));
}

Value* BatchChecks::keepLeadingDims(Builder& builder, Value* result, Value* input) {
  Value* leading = builder.script("def f(x: Tensor):\n    return x.size()[:-1]", {input});
  Value* merged = builder.script("def f(y: Tensor, leading: List[int]):\n    return y.dim() <= len(leading)",
                                 {result, leading});
  Value* checked = builder.select(
      merged, [&](Builder& arm) { return arm.call("aten::unflatten", {result, 0, leading}); },
      [&](Builder&) { return result; });
  byResult_.emplace(checked->unique(), Check{Check::Action::Reshapes, 2});
  return checked;
}

Value* BatchChecks::aroundIfSmall(Builder& builder, Value* input, Value* isSmall, const Step& enlarge,
                                  const std::function<Value*(Value*)>& kernel, const Step& crop) {
  const auto check = [&](Check::Action action, const Step& step, Value* value) {
    Value* result = builder.select(
        isSmall, [&](Builder& arm) { return step(arm, value); }, [&](Builder&) { return value; });
    byResult_.emplace(result->unique(), Check{action, 0});
    return result->setType(c10::TensorType::get());
  };
  return check(Check::Action::Crops, crop, kernel(check(Check::Action::Enlarges, enlarge, input)));
}

const BatchChecks::Check* BatchChecks::checkThatMade(const Value* value, Check::Action action) const {
  const auto found = byResult_.find(value->unique());
  return found != byResult_.end() && found->second.action == action ? &found->second : nullptr;
}

Value* BatchChecks::beforeAdding(Value* value) const {
  const bool isChecked =
      checkThatMade(value, Check::Action::Adds) || checkThatMade(value, Check::Action::Enlarges);
  return isChecked ? beforeAdding(operandOf(value)) : value;
}

Value* BatchChecks::beforeRemoval(Value* value) const {
  if (!checkThatMade(value, Check::Action::Removes) && !checkThatMade(value, Check::Action::Reshapes) &&
      !checkThatMade(value, Check::Action::Crops))
    return value;
  Value* operand = operandOf(value);
  const auto readsData = [](const Use& use) { return !hasRule(use.user, Rule::Metadata); };
  return std::ranges::count_if(operand->uses(), readsData) == 2 ? beforeRemoval(operand)
                                                                : value;  // one in each arm
}

void BatchChecks::dropBetweenKernels(Graph& graph) const {
  for (Node* node : allNodes(graph)) {
    const Check* add =
        node->outputs().size() == 1 ? checkThatMade(node->output(), Check::Action::Adds) : nullptr;
    Value* removed = add ? operandOf(node->output()) : nullptr;
    const Check* remove = removed ? checkThatMade(removed, Check::Action::Removes) : nullptr;
    if (!remove || remove->rank != add->rank) continue;
    node->output()->replaceAllUsesWith(operandOf(removed));
    node->input()->replaceAllUsesWith(removed->node()->input());
  }
}

}  // namespace jitquant
