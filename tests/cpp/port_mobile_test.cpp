// libtorch may lack XNNPACK, so a module stands in for its packed weights.
#include "support.h"
#include "transforms/porting.h"

namespace jitquant {
namespace {

// Runs `op` on `x`, with weights that were packed from `weight` and these further arguments.
at::Tensor runUnpacked(const char* op, const at::Tensor& x, const at::Tensor& weight,
                       const std::string& arguments) {
  Module packed("Packed"), root("Mobile");
  packed.register_buffer("weight", weight);
  packed.define("def __getstate__(self):\n  return self.weight, None, " + arguments + "\n");
  root.register_module("packed", packed);
  const auto graph = std::make_shared<Graph>();
  Value* self = graph->addInput()->setType(root.type());
  const std::vector<Value*> inputs{graph->addInput(), graph->insertGetAttr(self, "packed")};
  graph->registerOutput(graph->insertNode(graph->create(Symbol::fromQualString(op), inputs))->output());

  Program program(root, std::vector<Method>{{"forward", graph, schemaOf(*graph)}});
  unpackMobileOps(program);
  EXPECT_TRUE(program.wasPorted);
  torch::jit::Stack stack{root._ivalue(), x};
  torch::jit::InterpreterState(torch::jit::Code(graph, "forward")).run(stack);
  return stack[0].toTensor();
}

TEST(PortMobile, PackedOpsBecomePlainOnes) {
  const at::Tensor x = at::randn({1, 4, 6, 6}), matrix = at::randn({3, 6}), kernel = at::randn({4, 2, 3, 3});
  EXPECT_TRUE(runUnpacked("prepacked::linear_clamp_run", x, matrix, "0.0, None")
                  .allclose(at::linear(x, matrix).relu()));
  EXPECT_TRUE(runUnpacked("prepacked::conv2d_clamp_run", x, kernel, "[2, 2], [1, 1], [1, 1], 2, 0.0, 6.0")
                  .allclose(at::conv2d(x, kernel, {}, 2, 1, 1, 2).clamp(0, 6)));
  EXPECT_TRUE(runUnpacked("prepacked::conv2d_transpose_clamp_run", x, kernel,
                          "[2, 2], [0, 0], [1, 1], [3, 3], 2, None, None")
                  .allclose(at::conv_transpose2d(x, kernel, {}, 2, 0, 1, 2, 3)));
}

}  // namespace
}  // namespace jitquant
