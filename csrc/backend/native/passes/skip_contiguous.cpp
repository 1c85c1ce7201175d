// The kernels read any layout, or copy just what they must. So does `reshape`, which each `view` becomes.
#include "backend/native/passes/common.h"
#include "ops/traits.h"

namespace jitquant::native {
namespace {

void readBeforeCopies(Port& port, Node* reader, NativeGraph& graph) {
  for (Node* copy; is(copy = port->node(), "aten::contiguous") &&
                   graph.isUnchangedBetween(copy->input(0), copy, reader) &&
                   graph.isUnchangedBetween(copy->output(), copy, reader);)
    port = copy->input(0);
}

// Whether only native ops and reshapes read the value, directly or through views that take any strides.
bool mayHaveAnyStrides(Value* value, NativeGraph& graph) {
  const auto takesAny = [&](const Use& use) {
    Node* user = use.user;
    // A term of attention's scores is read many times.
    if (const NativeOp* op = graph.opAt(user)) return op->kind != OpKind::Attention;
    const bool isView = isAnyOf(user, {"aten::permute", "aten::transpose", "aten::slice", "aten::narrow",
                                       "aten::select", "aten::unsqueeze", "aten::chunk", "aten::split",
                                       "aten::split_with_sizes", "aten::unbind", "prim::ListUnpack"});
    const bool isReshape = isAnyOf(user, {"aten::view", "aten::reshape", "aten::flatten"}) &&
                           !user->schema().overload_name().starts_with("dtype");
    return (isView || isReshape) && std::ranges::all_of(user->outputs(), [&](Value* output) {
             return graph.isNeverWritten(output) && !graph.aliasing.isStored(output) &&
                    (isReshape || mayHaveAnyStrides(output, graph));
           });
  };
  return std::ranges::all_of(dataUses(value), takesAny);
}

bool isNeedless(Node* copy, NativeGraph& graph) {
  return graph.isNeverWritten(copy->input(0)) && graph.isNeverWritten(copy->output()) &&
         !graph.aliasing.isReturned(copy->output()) && !graph.isLayoutObserved(copy->output()) &&
         !graph.statics.isStatic(copy->output()) && mayHaveAnyStrides(copy->output(), graph);
}

}  // namespace

void skipContiguous(NativeGraph& graph) {
  for (Node* node : allNodes(graph.script)) {
    if (!is(node, "aten::contiguous") || !isNeedless(node, graph)) continue;
    for (const Use& use : dataUses(node->output())) {
      if (!isPlaceholder(use.user)) graph.noteChangedLayout(use.user->output(0));
    }
    graph.replace(node->output(), node->input(0));
  }
  for (MatmulOp* op : graph.ops<MatmulOp>()) {
    for (Port* port : {&op->input, &op->matrix}) readBeforeCopies(*port, op->node, graph);
  }
  for (GemmOp* op : graph.ops<GemmOp>()) readBeforeCopies(op->input, op->node, graph);
  for (NormOp* op : graph.ops<NormOp>()) readBeforeCopies(op->input, op->node, graph);
  for (AttentionOp* op : graph.ops<AttentionOp>()) {
    for (Port* port : {&op->input, &op->key, &op->value}) readBeforeCopies(*port, op->node, graph);
    // A term of the scores is read fastest along its keys, as it lies unless its dimensions were moved.
    for (Port* port : {&op->mask, &op->bias, &op->secondBias}) {
      if (*port && is((*port)->node(), "aten::contiguous") &&
          !hasTrait((*port)->node()->input(0)->node(), Trait::RearrangesDims) &&
          !graph.statics.isStatic(*port))
        readBeforeCopies(*port, op->node, graph);
    }
  }
}

}  // namespace jitquant::native
