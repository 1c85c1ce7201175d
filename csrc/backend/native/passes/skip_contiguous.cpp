// The kernels of these ops read any layout, or copy just what they must.
#include "backend/native/passes/passes.h"

namespace jitquant::native {
namespace {

void readBeforeCopies(Port& port, Node* reader, NativeGraph& graph) {
  for (Node* copy; is(copy = port->node(), "aten::contiguous") &&
                   graph.isUnchangedBetween(copy->input(0), copy, reader) &&
                   graph.isUnchangedBetween(copy->output(), copy, reader);)
    port = copy->input(0);
}

}  // namespace

void skipContiguous(NativeGraph& graph) {
  for (GemmOp* op : graph.ops<GemmOp>()) readBeforeCopies(op->input, op->node, graph);
  for (NormOp* op : graph.ops<NormOp>()) readBeforeCopies(op->input, op->node, graph);
  for (AttentionOp* op : graph.ops<AttentionOp>()) {
    for (Port* port : {&op->input, &op->key, &op->value}) readBeforeCopies(*port, op->node, graph);
  }
}

}  // namespace jitquant::native
