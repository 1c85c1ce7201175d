// Attention over the pixels of an image keeps its channels first, and so multiplies in the other order:
//
//   v @ softmax(s).T      becomes      (softmax(s) @ v.T).T
#include "backend/native/passes/common.h"

namespace jitquant::native {

void untransposeAttention(NativeGraph& graph) {
  for (Node* last : allNodes(graph.script)) {
    if (!isAnyOf(last, {"aten::matmul", "aten::bmm"}) || last->inputs().size() != 2) continue;
    Value *values = last->input(0), *weights = untransposed(last->input(1), graph), *old = last->output();
    if (!weights || !is(weights->node(), "aten::softmax") || !graph.isNeverWritten(weights) ||
        !graph.isNeverWritten(last->input(1)) || !graph.isNeverWritten(old) || graph.isLayoutObserved(old) ||
        !(is(last, "aten::bmm") || isMatrix(values, graph)))
      continue;
    Builder builder = Builder::before(last);
    const auto transposed = [&](Value* matrices) {
      return builder.call("aten::transpose", {matrices, -2, -1});
    };
    Value* result = transposed(builder.repeat(last, {weights, transposed(values)})->output());
    graph.noteChangedLayout(result);
    graph.replace(old, result);
  }
}

}  // namespace jitquant::native
