#include "ir/builder.h"
#include "ir/marks.h"
#include "transforms/porting.h"

namespace jitquant {
namespace {

constexpr int kMobileGeneration = 2;

// The arguments that the weight was packed with: weight, bias, the geometry of a convolution, and two bounds.
std::vector<IValue> packedArguments(Value* context, const Module& root) {
  const auto packed = storedValue(context, root);
  if (!packed || !packed->isObject()) {
    fail(describePath(pathOf(context->node())),
         " packs its weights for XNNPACK as it runs; save the model before optimize_for_mobile");
  }
  return packed->toObjectRef().type()->getMethod("__getstate__")({*packed}).toTupleRef().elements().vec();
}

}  // namespace

void unpackMobileOps(Program& program) {
  for (Method& method : program.methods) {
    for (Node* node : allNodes(*method.graph)) {
      if (!isAnyOf(node, {"prepacked::linear_clamp_run", "prepacked::conv2d_clamp_run",
                          "prepacked::conv2d_transpose_clamp_run"}))
        continue;
      const std::vector<IValue> packed = packedArguments(node->input(1), program.source);
      std::vector<Operand> inputs{node->input(0)};
      inputs.insert(inputs.end(), packed.begin(), packed.end() - 2);
      const bool transposed = is(node, "prepacked::conv2d_transpose_clamp_run");
      if (transposed) std::swap(inputs[6], inputs[7]);  // the plain op takes groups before dilation
      Builder builder = Builder::before(node);
      Value* result = builder.call(transposed          ? "aten::conv_transpose2d"
                                   : inputs.size() > 3 ? "aten::conv2d"
                                                       : "aten::linear",
                                   inputs);
      markGeneration(result, kMobileGeneration);
      const IValue &low = packed.end()[-2], &high = packed.back();
      replaceNode(node,
                  low.isNone() && high.isNone() ? result : builder.call("aten::clamp", {result, low, high}));
      program.wasPorted = true;
    }
  }
}

}  // namespace jitquant
