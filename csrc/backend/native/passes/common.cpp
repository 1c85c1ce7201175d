#include "backend/native/passes/common.h"

#include "backend/native/graph/channel_views.h"
#include "ir/marks.h"
#include "ops/table.h"

namespace jitquant::native {

Value* materialize(const Operand& operand, Builder& builder) {
  return operand.value ? operand.value : builder.constant(operand.constant);
}

Value* insertAffine(Builder& builder, Value* gains, Value* offsets) {
  gains = builder.unwrap(gains);
  offsets = offsets ? builder.unwrap(offsets)
                    : builder.script("def f(gains: Tensor):\n    return torch.zeros(gains.size(), dtype=6)",
                                     {gains});
  return markPacking(
      builder.call("aten::stack", {builder.list(c10::TensorType::get(), {gains, offsets}), 0}));
}

Value* insertQParamSlice(Value* table, int64_t first, int64_t count, Builder& builder) {
  return count == 0 ? table
                    : markPacking(builder.contiguous(
                          builder.call("aten::slice", {table, 1, first, first + count, 1})));
}

Match<bool> matchImageOp(Node* node, Value* image, NativeGraph& graph) {
  if (node->outputs().size() != 1 || graph.statics.isStatic(node->output()) || graph.needsGradient(node))
    return {};
  const bool isAfterOp = channelViewOf(image, graph).has_value();
  if (!isAfterOp && graph.worksOnSmallTensors(node)) return {};
  if (!isAfterOp && !graph.isFloat32(image)) return kMayNotBeFloat32;
  if (const Reason reason = opOf(node) ? guardOf(node, graph.statics) : Reason()) return Declined{*reason};
  if (graph.isLayoutObserved(node->output())) return kLayoutIsObserved;
  return true;
}

std::optional<int64_t> spatialDimsOf(Value* image, NativeGraph& graph) {
  const auto rank = graph.infoOf(image).rank;
  if (!rank) return graph.imageDimsOf(image);
  return *rank > 2 && *rank <= 2 + runtime::kAxes ? std::optional(*rank - 2) : std::nullopt;
}

bool mayHaveSameSizes(Value* first, Value* second, NativeGraph& graph) {
  const auto one = graph.shapes.extentsOf(first), other = graph.shapes.extentsOf(second);
  return !one || !other || std::ranges::equal(*one, *other, [](const Extent& a, const Extent& b) {
    return (a == Extent()) == (b == Extent());
  });
}

bool isMatrix(Value* value, NativeGraph& graph) {
  Node* node = value->node();
  const auto dim = [&](size_t input) {
    return is(node, "aten::transpose") ? graph.number(node->input(input)) : std::nullopt;
  };
  return graph.infoOf(value).rank >= 2 || is(node, "aten::bmm") || graph.opAt<MatmulOp>(node) ||
         (dim(1) && dim(2) && (std::max(dim(1), dim(2)) >= 1 || std::min(dim(1), dim(2)) <= -2)) ||
         (isAnyOf(node, {"aten::softmax", "aten::mul", "aten::div", "aten::contiguous"}) &&
          isMatrix(node->input(0), graph));
}

Value* untransposed(Value* value, NativeGraph& graph) {
  Node* node = value->node();
  if (is(node, "aten::transpose")) {
    const auto first = graph.dimFromEnd(value, node->input(1)),
               second = graph.dimFromEnd(value, node->input(2));
    return first && second && std::minmax({*first, *second}) == std::pair<int64_t, int64_t>(-2, -1)
               ? node->input(0)
               : nullptr;
  }
  auto order = is(node, "aten::permute") && !graph.statics.isLate(node->input(1))
                   ? graph.statics.ints(node->input(1))
                   : std::nullopt;
  const int64_t rank = order ? std::ssize(*order) : 0;
  if (rank < 2) return nullptr;
  std::swap(order->back(), order->end()[-2]);
  for (int64_t& dim : *order) dim += dim < 0 ? rank : 0;
  return std::ranges::equal(*order, std::views::iota(int64_t{0}, rank)) ? node->input(0) : nullptr;
}

bool mayWriteAmong(const std::vector<Node*>& steps) {
  for (Node* node = steps.front(); node != steps.back(); node = node->next()) {
    const bool mayWrite =
        !isPlaceholder(node) && (isInPlace(node) || !node->blocks().empty() || node->hasSideEffects());
    if (mayWrite && std::ranges::count(steps, node) == 0) return true;
  }
  return false;
}

std::vector<Use> dataUses(Value* value) {
  std::vector<Use> uses = value->uses();
  std::erase_if(uses, [](const Use& use) { return hasRule(use.user, Rule::Metadata); });
  return uses;
}

}  // namespace jitquant::native
