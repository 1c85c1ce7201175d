// Models that cut an image into windows pad it to a multiple of the window, by amounts that they compute.
// Those are mostly all zero, and torch would still copy the tensor.
#include "backend/native/passes/passes.h"
#include "ops/table.h"

namespace jitquant::native {

void skipEmptyPadding(NativeGraph& graph) {
  for (Node* pad : allNodes(graph.script)) {
    if (!hasFamily(pad, Family::Pad) || graph.statics.isStatic(pad->input(1)) ||
        graph.worksOnSmallTensors(pad))
      continue;
    Value *input = pad->input(0), *output = pad->output();
    if (!graph.isNeverWritten(input) || !graph.isNeverWritten(output) || graph.aliasing.isReturned(output) ||
        graph.aliasing.isStored(output) || graph.isLayoutObserved(output))
      continue;
    Builder builder = Builder::after(pad);
    Value* isEmpty = builder.script("def f(amounts: List[int]):\n    return amounts.count(0) == len(amounts)",
                                    {pad->input(1)});
    builder.bypass({pad}, isEmpty, [&](Builder&) { return input; });
    graph.noteChangedLayout(pad->owningBlock()->owningNode()->output());
  }
}

}  // namespace jitquant::native
