// A scripted model masks its scores in a branch. The steps before and after it move into both of its arms, so
// that raiseAttention finds a whole formula in each:
//
//   s = q @ k                               if mask is not None:
//   if mask is not None: s = s + mask         y = softmax(q @ k + mask) @ v
//   y = softmax(s) @ v                      else:
//                                             y = softmax(q @ k) @ v
#include "backend/native/passes/common.h"

namespace jitquant::native {
namespace {

using Steps = std::vector<Node*>;

bool isProduct(Node* node) {
  return isAnyOf(node, {"aten::matmul", "aten::bmm"}) && node->inputs().size() == 2;
}

// From the node that makes the value back along first inputs, as long as they are steps between the two
// products. The last node is none.
Steps stepsBefore(Value* value) {
  Steps steps{value->node()};
  while (isAnyOf(steps.back(), {"aten::softmax", "aten::to", "aten::mul", "aten::div", "aten::add",
                                "aten::masked_fill", "aten::view", "aten::reshape"}) &&
         isTensor(steps.back()->input(0)))
    steps.push_back(steps.back()->input(0)->node());
  return steps;
}

bool isInside(Node* node, Node* branch) {
  while (node && node != branch) node = node->owningBlock()->owningNode();
  return node;
}

struct FoundBranch {
  Value* scores;               // the branch's output
  Steps tail;                  // from the last product back to the step that reads those
  std::array<Steps, 2> heads;  // for each arm, from its result back to the first product
};

std::optional<FoundBranch> matchBranch(Node* last, NativeGraph& graph) {
  if (!isProduct(last) || graph.needsGradient(last)) return std::nullopt;
  Steps tail = stepsBefore(last->input(0));
  Node* branch = tail.back();
  tail.pop_back();
  tail.insert(tail.begin(), last);
  if (branch->kind() != prim::If || branch->owningBlock() != last->owningBlock() ||
      std::ranges::none_of(tail, [](Node* step) { return is(step, "aten::softmax"); }))
    return std::nullopt;
  const auto canMove = [&](Node* step) {
    return graph.isNeverWritten(step->output()) &&
           std::ranges::all_of(step->inputs(), [&](Value* input) { return graph.isNeverWritten(input); });
  };
  const auto existsBefore = [&](Value* input) {
    return graph.statics.isStatic(input) || (input->node() != branch && dominates(input->node(), branch));
  };
  for (Node* step : tail) {
    if (!canMove(step) || !soleUser(step->input(0)) ||
        !std::ranges::all_of(step->inputs().slice(1), existsBefore))
      return std::nullopt;
  }
  FoundBranch found{tail.back()->input(0), tail, {}};
  for (const size_t arm : {0, 1}) {
    const Steps& head = found.heads[arm] =
        stepsBefore(branch->blocks()[arm]->outputs()[found.scores->offset()]);
    if (!isProduct(head.back())) return std::nullopt;
    const auto isPartOfIt = [&](const Use& use) {
      return isInside(use.user, branch) || std::ranges::count(head, use.user) > 0;
    };
    for (Node* step : head) {
      if (!canMove(step) || !std::ranges::all_of(step->output()->uses(), isPartOfIt)) return std::nullopt;
    }
  }
  return found;
}

// Repeats the steps at the end of the arm, and returns the last one's result.
Value* repeatInArm(Block* arm, const Steps& head, const Steps& tail, NativeGraph& graph) {
  Builder builder = Builder::atEnd(arm);
  Value* result = head.back()->input(0);
  for (const Steps* steps : {&head, &tail}) {
    for (Node* step : *steps | std::views::reverse) {
      std::vector<Value*> inputs{result};
      for (Value* input : step->inputs().slice(1)) {
        inputs.push_back(builder.reuse(input));
      }
      result = builder.repeat(step, inputs)->output();
      graph.shapes.copy(step->output(), result);
    }
  }
  return result;
}

}  // namespace

void moveAttentionIntoBranches(NativeGraph& graph) {
  for (Node* last : allNodes(graph.script)) {
    const auto found = matchBranch(last, graph);
    if (!found) continue;
    Node* branch = found->scores->node();
    for (const size_t i : {0, 1}) {
      Block* arm = branch->blocks()[i];
      Value* result = repeatInArm(arm, found->heads[i], found->tail, graph);
      graph.inherit(last->output(), result);
      arm->registerOutput(result);
    }
    graph.replaceUses(last->output(), branch->addOutput()->setType(c10::TensorType::get()));
  }
}

}  // namespace jitquant::native
