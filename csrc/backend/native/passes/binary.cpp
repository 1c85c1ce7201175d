//   conv(x) + y      becomes      conv(x), with y added in its epilogue
#include "backend/native/passes/common.h"
#include "ops/table.h"

namespace jitquant::native {
namespace {

using runtime::Combine;

struct FoundBinary {
  bool multiplies;
  EpilogueOp* host;  // whose epilogue takes it; null for an elementwise op of its own
  Value* other;
};

// The host reads the other operand earlier than the node did.
Reason whyNotInEpilogue(const EpilogueOp& host, Value* other, Node* node, bool multiplies,
                        NativeGraph& graph) {
  if (soleUser(host.output()) != node) return "other ops read its operand too";
  if (host.node->owningBlock() != node->owningBlock())
    return "its operand is made outside its branch or loop";
  if (host.combine != Combine::None || !host.program.empty())
    return "the epilogue before it has a second operand already";
  // A product of images is mostly one with a gate, for which the elementwise op has a kernel.
  if (multiplies && host.spatialDims > 0) return "a convolution's epilogue does not multiply";
  if (!dominates(other->node(), host.node)) return "its other operand is computed later";
  return mayHaveSameSizes(host.output(), other, graph) ? Reason() : "it broadcasts";
}

Match<FoundBinary> matchBinary(Node* node, NativeGraph& graph) {
  const Op* row = opOf(node);
  const bool multiplies = row && row->schema == "aten::mul.Tensor";
  if (!row || (!multiplies && row->schema != "aten::add.Tensor")) return {};
  const std::array operands{node->input(0), node->input(1)};
  const auto hostOf = [&](Value* operand) { return graph.producerOf<EpilogueOp>(operand); };
  const Layer* layer = graph.layerAt(node);
  if (!layer || !layer->mayBeQuantized || std::ranges::none_of(operands, hostOf)) return {};
  if (const Reason reason = guardOf(node, graph.statics)) return Declined{*reason};
  if (graph.isLayoutObserved(node->output())) return kLayoutIsObserved;
  for (Value* operand : operands) {
    if (graph.statics.isStatic(operand)) return Declined{"one operand is a constant"};
    if (!hostOf(operand) && !graph.isFloat32(operand)) return kMayNotBeFloat32;
    if (graph.aliasing.isPinned(operand)) return kChangedInPlace;
  }
  Reason reason;
  for (const size_t side : {0, 1}) {
    EpilogueOp* host = hostOf(operands[side]);
    if (host && !(reason = whyNotInEpilogue(*host, operands[1 - side], node, multiplies, graph)))
      return FoundBinary{multiplies, host, operands[1 - side]};
  }
  const auto dims = graph.imageDimsOf(operands[0]);
  if (dims && dims == graph.imageDimsOf(operands[1])) return FoundBinary{multiplies, nullptr, operands[1]};
  return Declined{*reason};
}

}  // namespace

EpilogueOp* fuseBinary(Node* node, NativeGraph& graph) {
  const auto found = graph.accept(matchBinary(node, graph), node, "epilogue");
  if (!found) return nullptr;
  EpilogueOp* op = found->host;
  if (!op) {
    op = &graph.insert<ElementwiseOp>(node);
    op->input = node->input(0);
    op->spatialDims = *graph.imageDimsOf(op->input);
  }
  op->combine = found->multiplies         ? Combine::Multiply
                : op->activation.isNone() ? Combine::AddBefore
                                          : Combine::AddAfter;
  op->other = found->other;
  graph.fuse(node, *op);
  return op;
}

}  // namespace jitquant::native
