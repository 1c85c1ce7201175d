#include "qdq/detours.h"

#include "ops/guards.h"
#include "ops/table.h"

namespace jitquant {
namespace {

bool mayHaveOddStrides(Value* quantized) {
  Node* node = quantized->node();
  if (node->kind() == prim::If) {
    return std::ranges::any_of(
        node->blocks(), [&](Block* arm) { return mayHaveOddStrides(arm->outputs()[quantized->offset()]); });
  }
  if (!hasRule(node, Rule::Exact) || node->inputs().empty() || opOf(node)->batchRank > 0 ||
      is(node, "aten::contiguous"))
    return false;
  return isAnyOf(node, {"aten::unsqueeze", "aten::unsqueeze_", "aten::permute", "aten::transpose",
                        "aten::reshape", "aten::view", "aten::unflatten"}) ||
         std::ranges::any_of(node->inputs(), mayHaveOddStrides);
}

// A channels-last tensor can have any stride in a dimension of size one, and the kernels for pooling and
// upsampling then disagree with themselves about its layout. A 1-D pool adds such a dimension itself.
bool misreadsLayout(Node* node, Value* quantized, Target target) {
  const Op& op = *opOf(node);
  if (op.batchRank == 3) {
    Node* origin = gridOrigin(quantized);
    if (!origin || !is(origin->input(0)->node(), "aten::linear")) return true;
  }
  if (op.batchRank > 0 || op.schema.starts_with("aten::upsample")) return mayHaveOddStrides(quantized);
  // qnnpack's clamp is wrong on any channels-last tensor.
  const bool clamps =
      op.schema == "aten::clamp" || op.schema == "aten::hardtanh" || op.schema == "aten::relu6";
  return clamps && (target == Target::OwnLowering || engineIs(at::QEngine::QNNPACK));
}

}  // namespace

bool mustStayInPlace(Node* node, const Aliasing& aliasing) {
  const bool oneOfSeveral = node->owningBlock()->owningNode() &&
                            isAnyOf(node, {"aten::upsample_nearest2d", "aten::upsample_nearest3d"});
  if (oneOfSeveral) return true;
  for (Value* list : node->inputs().slice(1)) {
    if (list->node()->kind() != prim::ListConstruct || !aliasing.isPinned(list)) continue;
    for (const Use& use : list->uses()) {
      const auto precedes = [&](Value* input) { return input->node()->isBefore(use.user); };
      if (isInPlace(use.user) && std::ranges::all_of(node->inputs().slice(1), precedes)) return true;
    }
  }
  return false;
}

void markBareStatements(Graph& graph) {
  for (Node* node : allNodes(graph)) {
    const bool keepsGrid = hasRule(node, Rule::Inherit) || hasRule(node, Rule::Fixed);
    if (keepsGrid && isInPlace(node) && !node->hasUses()) node->i_(attr::inplace, 1);
  }
}

bool isBareStatement(const Node* node) {
  return node->hasAttribute(attr::inplace);
}

void unmarkBareStatements(Graph& graph) {
  for (Node* node : allNodes(graph)) {
    if (isBareStatement(node)) node->removeAttribute(attr::inplace);
  }
}

Value* withSafeLayout(Node* node, Value* quantized, Target target) {
  if (!misreadsLayout(node, quantized, target)) return quantized;
  return Builder::before(node).contiguous(quantized);
}

}  // namespace jitquant
