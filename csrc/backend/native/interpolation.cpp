#include "backend/native/interpolation.h"

#include "backend/native/images.h"
#include "ops/table.h"

namespace jitquant {
namespace {

// Follows the code as it would run if the one image whose rank it asks for had, or lacked, its batch
// dimension.
class RankAssumption {
 public:
  RankAssumption(bool hasBatch, NativeGraph& native) : hasBatch_(hasBatch), native_(native) {}

  // The value that a branch's output would be, as far as that is known.
  Value* resolve(Value* value) {
    for (Node* node; (node = value->node())->kind() == prim::If;) {
      const auto condition = evaluate(node->input());
      if (!condition) break;
      value = node->blocks()[condition->toBool() ? 0 : 1]->outputs()[value->offset()];
    }
    return value;
  }

  std::optional<IValue> evaluate(Value* value) {
    Node* node = (value = resolve(value))->node();
    if (!isTensor(value) && native_.statics.isStatic(value) && !native_.statics.isLate(value))
      return native_.statics.get(value);
    if (node->kind() == prim::ListConstruct) return filledList(node);
    if (is(node, "aten::dim") && imageDimsOf(node->input(0)) && (!image || image == node->input(0)))
      return *imageDimsOf(image = node->input(0)) + (hasBatch_ ? 2 : 1);
    if (!isAnyOf(node, {"aten::eq", "aten::sub"}) || node->inputs().size() != 2) return std::nullopt;
    const auto first = evaluate(node->input(0)), second = evaluate(node->input(1));
    if (!first || !second || !first->isInt() || !second->isInt()) return std::nullopt;
    return is(node, "aten::eq") ? IValue(first->toInt() == second->toInt())
                                : IValue(first->toInt() - second->toInt());
  }

  Value* image = nullptr;

 private:
  // [x for _ in range(n)]
  std::optional<IValue> filledList(Node* list) {
    const auto& uses = list->output()->uses();
    const auto writes = [](const Use& use) { return isInPlace(use.user); };
    const auto write = std::ranges::find_if(uses, writes);
    if (!list->inputs().empty() || std::ranges::count_if(uses, writes) != 1 ||
        !is(write->user, "aten::append"))
      return std::nullopt;
    Node* loop = write->user->owningBlock()->owningNode();
    if (!loop || loop->kind() != prim::Loop || loop->owningBlock() != list->owningBlock())
      return std::nullopt;
    const auto holds = [](Value* condition) { return torch::jit::constant_as<bool>(condition) == true; };
    const auto count = evaluate(loop->input(0)), element = evaluate(write->user->input(1));
    if (!count || !element || count->toInt() < 0 || !holds(loop->input(1)) ||
        !holds(loop->blocks()[0]->outputs()[0]))
      return std::nullopt;
    if (element->isInt()) return std::vector(count->toInt(), element->toInt());
    return element->isDouble() ? std::optional<IValue>(std::vector(count->toInt(), element->toDouble()))
                               : std::nullopt;
  }

  const bool hasBatch_;
  NativeGraph& native_;
};

// Whether it would raise, or upsample as the runtime's op then does.
bool fitsWithoutBatch(Value* output, Node* upsample, NativeGraph& native) {
  Node* node = RankAssumption(false, native).resolve(output)->node();
  const auto isNearest = [](Node* op) { return functionalName(op).starts_with("aten::upsample_nearest"); };
  return node->kind() == prim::Uninitialized || (isNearest(node) && isNearest(upsample));
}

}  // namespace

Node* callInterpolation(Node* branch, NativeGraph& native) {
  if (branch->kind() != prim::If || branch->outputs().size() != 1 || !isTensor(branch->output()))
    return nullptr;
  RankAssumption batch(true, native);
  Node* upsample = batch.resolve(branch->output())->node();
  if (!hasFamily(upsample, Family::Upsample) || upsample->input(0) != batch.image ||
      !soleUser(upsample->output()) || native.aliasing.isPinned(batch.image) ||
      native.aliasing.isPinned(branch->output()) || !fitsWithoutBatch(branch->output(), upsample, native))
    return nullptr;
  Builder builder = Builder::after(branch);
  std::vector<Value*> inputs{batch.image};
  for (Value* input : upsample->inputs().slice(1)) {
    const auto known = batch.evaluate(input);
    if (!known && !dominates(input->node(), branch)) return nullptr;
    inputs.push_back(known ? builder.constant(*known) : input);
  }
  Node* hoisted = builder.repeat(upsample, inputs);
  native.shapes.copy(branch->output(), hoisted->output());
  native.aliasing.inherit(branch->output(), hoisted->output());
  branch->output()->replaceAllUsesWith(hoisted->output());
  Node* call = callImageOp(hoisted, native);
  call ? setArgument(call, "like_interpolate", true) : native.replace(hoisted->output(), branch->output());
  return call;
}

}  // namespace jitquant
