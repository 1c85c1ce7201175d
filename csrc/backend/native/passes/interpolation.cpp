// A scripted F.interpolate picks its op by the rank of its input, and a convolution's result can have either
// of two.
//
//   if y.dim() == 3: upsample_1d(y, ...) elif y.dim() == 4: upsample_2d(y, ...) else: ...
//
// becomes the resize op for a batch, which also knows what the other branches do without one.
#include "backend/native/passes/common.h"

namespace jitquant::native {
namespace {

// Follows the code as it would run if the one image whose rank it asks for had, or lacked, its batch
// dimension.
class RankAssumption {
 public:
  RankAssumption(bool hasBatch, NativeGraph& graph) : hasBatch_(hasBatch), graph_(graph) {}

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
    if (!isTensor(value) && graph_.statics.isStatic(value) && !graph_.statics.isLate(value))
      return graph_.statics.get(value);
    if (node->kind() == prim::ListConstruct) return filledList(node);
    if (is(node, "aten::dim") && graph_.imageDimsOf(node->input(0)) && (!image || image == node->input(0)))
      return *graph_.imageDimsOf(image = node->input(0)) + (hasBatch_ ? 2 : 1);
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
  NativeGraph& graph_;
};

// Whether it would raise, or upsample as the runtime's op then does.
bool fitsWithoutBatch(Value* output, Node* upsample, NativeGraph& graph) {
  Node* node = RankAssumption(false, graph).resolve(output)->node();
  const auto isNearest = [](Node* op) {
    return functionalName(op).find("upsample_nearest") != std::string::npos;
  };
  return node->kind() == prim::Uninitialized || (isNearest(node) && isNearest(upsample));
}

// The op that a batch reaches, and its arguments as they are outside the branch.
struct FoundInterpolate {
  Node* upsample;
  std::vector<Operand> arguments;
};

Match<FoundInterpolate> matchInterpolate(Node* branch, NativeGraph& graph) {
  if (branch->kind() != prim::If || branch->outputs().size() != 1 || !isTensor(branch->output())) return {};
  RankAssumption batch(true, graph);
  Node* upsample = batch.resolve(branch->output())->node();
  if (!isUpsampling(upsample) || upsample->input(0) != batch.image || !soleUser(upsample->output()))
    return {};
  if (graph.aliasing.isPinned(batch.image) || graph.aliasing.isPinned(branch->output()))
    return kChangedInPlace;
  if (graph.isLayoutObserved(branch->output())) return kLayoutIsObserved;
  if (!fitsWithoutBatch(branch->output(), upsample, graph))
    return Declined{"it does something else without a batch"};
  FoundInterpolate found{upsample, {batch.image}};
  for (Value* input : upsample->inputs().slice(1)) {
    const auto known = batch.evaluate(input);
    if (!known && !dominates(input->node(), branch)) return kArgumentsVary;
    found.arguments.push_back(known ? Operand(*known) : input);
  }
  return found;
}

}  // namespace

EpilogueOp* raiseInterpolate(Node* branch, NativeGraph& graph) {
  const auto found = graph.accept(matchInterpolate(branch, graph), branch, "upsampling");
  if (!found) return nullptr;
  // A copy of the op that nothing reads, for its arguments to be judged as any other's.
  Node* copy = Builder::after(branch).node(functionalName(found->upsample), found->arguments,
                                           {c10::TensorType::get()});
  const auto upsampling = graph.accept(matchUpsampling(copy, graph), branch, "upsampling");
  ResizeOp* op = upsampling ? &insertResize(copy, copy->input(0), *upsampling, graph) : nullptr;
  graph.remove(copy);
  if (!op) return nullptr;
  op->likeInterpolate = true;
  graph.replaceUses(branch->output(), op->output());
  return op;
}

}  // namespace jitquant::native
