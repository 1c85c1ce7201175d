#include "ops/upsampling.h"

#include "ir/builder.h"
#include "ops/table.h"
#include "transforms/canonical/canonicalize.h"

namespace jitquant {
namespace {

constexpr const char* kRowSize = R"(
def f(size: Optional[List[int]]) -> Optional[List[int]]:
    return None if size is None else [1, size[0]]
)";
constexpr const char* kRowFactors = R"(
def f(factors: Optional[List[float]]) -> Optional[List[float]]:
    return None if factors is None else [1.0, factors[0]]
)";

}  // namespace

void liftLineUpsampling(Graph& graph) {
  for (Node* node : allNodes(graph)) {
    if (const Op* op = opOf(node); !op || op->family != Family::Upsample || op->spatialDims != 1) continue;
    if (!opOf(node)->schema.ends_with(".vec") && !node->inputs().back()->mustBeNone()) continue;
    if (mayUpsampleNearestByFraction(node)) continue;
    Builder builder = Builder::before(node);
    std::vector<Operand> inputs(node->inputs().begin(), node->inputs().end());
    inputs.front() = builder.call("aten::unsqueeze", {node->input(0), 2});
    inputs[1] = builder.script(kRowSize, {node->input(1)});
    inputs.back() = builder.script(kRowFactors, {node->inputs().back()});
    Value* row = builder.call(
        is(node, "aten::upsample_nearest1d") ? "aten::upsample_nearest2d" : "aten::upsample_bilinear2d",
        inputs);
    node->output()->replaceAllUsesWith(builder.call("aten::squeeze", {row, 2}));
    node->destroy();
  }
}

}  // namespace jitquant
