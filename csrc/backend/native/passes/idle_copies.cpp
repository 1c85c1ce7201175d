// Models pad an image to a multiple of their window, and repeat a table for each row of the batch, by amounts
// that they compute. Those often change nothing, and torch would still copy the tensor.
#include "backend/native/passes/passes.h"
#include "ops/table.h"

namespace jitquant::native {
namespace {

constexpr const char* kPadsNothing = R"(
def f(x: Tensor, amounts: List[int]) -> bool:
    return amounts.count(0) == len(amounts)
)";

constexpr const char* kRepeatsOnce = R"(
def f(x: Tensor, repeats: List[int]) -> bool:
    return repeats == [1] * x.dim()
)";

}  // namespace

void skipIdleCopies(NativeGraph& graph) {
  for (Node* copy : allNodes(graph.script)) {
    const bool pads = hasFamily(copy, Family::Pad);
    if ((!pads && !is(copy, "aten::repeat")) || graph.statics.isStatic(copy->input(1)) ||
        graph.worksOnSmallTensors(copy))
      continue;
    Value *input = copy->input(0), *output = copy->output();
    if (!graph.isNeverWritten(input) || !graph.isNeverWritten(output) || graph.aliasing.isReturned(output) ||
        graph.aliasing.isStored(output) || graph.isLayoutObserved(output))
      continue;
    Builder builder = Builder::after(copy);
    builder.bypass({copy}, builder.script(pads ? kPadsNothing : kRepeatsOnce, {input, copy->input(1)}),
                   [&](Builder&) { return input; });
    graph.noteChangedLayout(copy->owningBlock()->owningNode()->output());
  }
}

}  // namespace jitquant::native
