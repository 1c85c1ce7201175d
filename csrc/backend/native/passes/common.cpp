#include "backend/native/passes/common.h"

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

Match<int64_t> matchImageInput(Node* node, NativeGraph& graph) {
  const auto dims = graph.imageDimsOf(node->input(0));
  if (!dims || node->outputs().size() != 1) return {};
  if (const Reason reason = guardOf(node, graph.statics)) return Declined{*reason};
  if (graph.isLayoutObserved(node->output())) return kLayoutIsObserved;
  return *dims;
}

std::optional<Reader> readerAt(const Use& use, const EpilogueOp& producer, const NativeGraph& graph) {
  auto* op = graph.opAt<EpilogueOp>(use.user);
  if (!op || op->spatialDims != producer.spatialDims) return std::nullopt;
  return Reader{op, graph.portAt(use)};
}

std::vector<Use> dataUses(Value* value) {
  std::vector<Use> uses = value->uses();
  std::erase_if(uses, [](const Use& use) { return hasRule(use.user, Rule::Metadata); });
  return uses;
}

}  // namespace jitquant::native
