#include "backend/torch/torch_backend.h"
#include "quant/verify.h"
#include "support.h"
#include "transforms/writes.h"

namespace jitquant::testing {
namespace {

constexpr const char* kBareWrite = R"(
  # CHECK: aten::cos(%changed)
  %a : Tensor = aten::sin(%x)
  %changed : Tensor = aten::relu_(%a)
  %b : Tensor = aten::cos(%a)
  return (%b))";

TEST(Analyses, LeaveTheGraphAsItIs) {
  Parsed ir(kBareWrite);
  const std::string before = ir.graph().toString();
  EXPECT_TRUE(Aliasing(ir.graph()).isPinned(nodesOfKind(ir.graph(), "aten::sin")[0]->output()));
  const StaticValues statics(ir.program());
  EXPECT_EQ(ir.graph().toString(), before);
}

TEST(PrivatizeWrites, LaterReadersArePointedAtTheWrite) {
  Parsed ir(kBareWrite);
  EXPECT_THROW(verifyFlat(ir.program()), std::logic_error);
  privatizeWrites(ir.graph());
  EXPECT_NO_THROW(verifyFlat(ir.program()));
  EXPECT_FALSE(Aliasing(ir.graph()).isPinned(nodesOfKind(ir.graph(), "aten::sin")[0]->output()));
  ir.check();
}

TEST(Verify, FindsALayerThatALaterStageHasLost) {
  Parsed ir(R"(
  %a : Tensor = aten::linear(%x, %w, %none)
  return (%a))");
  Layers layers = findLayers(ir.program(), ir.statics());
  EXPECT_THROW(verifyPlan(layers, ir.statics()), std::logic_error);  // in float, with no reason
  layers[0].report.precision = Precision::Dynamic;
  EXPECT_THROW(verifyPlan(layers, ir.statics()), std::logic_error);  // its weight is an argument
  EXPECT_THROW(verifyPlacement(ir.program(), layers, {}), std::logic_error);
  EXPECT_THROW(verifyLowered(ir.program(), layers), std::logic_error);
}

TEST(LayerNames, ANewKindOfLayerRenumbersNoOldOne) {
  Layers layers(4);
  for (Layer& layer : layers) layer.report.name = "block";
  numberRepeats(layers, {2, 1, 2, 1});
  EXPECT_EQ(layers[1].report.name, "block");
  EXPECT_EQ(layers[3].report.name, "block#2");
  EXPECT_EQ(layers[0].report.name, "block#3");
  EXPECT_EQ(layers[2].report.name, "block#4");
}

TEST(TorchBackend, LimitsAreThoseOfTheEngineThatItWasGiven) {
  Parsed ir(R"(
  %size : int[] = prim::Constant[value=[2, 2, 2]]()
  %ones : int[] = prim::Constant[value=[1, 1, 1]]()
  %a : Tensor = aten::max_pool3d(%x, %size, %size, %ones, %ones, %true)
  return (%a))");
  Node* pool = nodesOfKind(ir.graph(), "aten::max_pool3d")[0];
  EXPECT_TRUE(TorchBackend(at::QEngine::QNNPACK).exceedsLimits(pool, {}, ir.statics()));
  EXPECT_FALSE(TorchBackend(at::QEngine::X86).exceedsLimits(pool, {}, ir.statics()));
}

}  // namespace
}  // namespace jitquant::testing
