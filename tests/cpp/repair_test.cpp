#include "compat/repair.h"

#include "backend/torch/layout.h"
#include "support.h"
#include "transforms/canonical/canonicalize.h"

namespace jitquant::testing {
namespace {

TEST(DropUnusedTriples, ATripleStandsOnlyBeforeADynamicKernel) {
  Parsed ir(R"(
  # CHECK: aten::linear(%d, %wd,
  # CHECK: aten::linear(%y, %w,
  # CHECK: aten::sin(%y)
  %s : float, %z : int = aten::_choose_qparams_per_tensor(%y, %true)
  %yq : Tensor = aten::quantize_per_tensor(%y, %s, %z, %uint8)
  %d : Tensor = aten::dequantize(%yq)
  %wd : Tensor = aten::dequantize(%q)
  %a : Tensor = aten::linear(%d, %wd, %none)
  %b : Tensor = aten::linear(%d, %w, %none)
  %c : Tensor = aten::sin(%d)
  return (%a, %b, %c))");
  dropUnusedTriples(ir.graph());
  ir.check();
}

TEST(DropPairsAroundWrites, AChangeReachesTheArgumentAndLaterReaders) {
  Parsed ir(R"(
  # CHECK: aten::dequantize(%q)
  # CHECK-NEXT: aten::linear
  # CHECK-NEXT: aten::neg_(%x)
  # CHECK-NEXT: aten::linear(%x,
  %d : Tensor = aten::dequantize(%q)
  %a : Tensor = aten::linear(%d, %w, %none)
  %ignored : Tensor = aten::neg_(%d)
  %b : Tensor = aten::linear(%d, %w, %none)
  return (%a, %b))");
  dropPairsAroundWrites(ir.graph(), Aliasing(ir.graph(), Aliasing::QuantPairs::Transparent));
  ir.check();
}

TEST(DropUnusableWeightPairs, ADynamicWeightFromTheInputsStaysInFloat) {
  Parsed ir(R"(
  # CHECK-NOT: aten::quantize_per_tensor
  # CHECK: aten::linear(%y, %x,
  %d : Tensor = aten::dequantize(%q)
  %a : Tensor = aten::linear(%y, %d, %none)
  return (%a))");
  dropUnusableWeightPairs(ir.graph(), ir.statics(), QuantType::Dynamic, {at::QEngine::X86, true});
  ir.check();
}

TEST(LiftLineUpsampling, UpsamplesOneRow) {
  Parsed ir(R"(
  # CHECK: aten::unsqueeze(%y,
  # CHECK: aten::upsample_nearest2d
  # CHECK: aten::squeeze
  %size : int[] = prim::ListConstruct(%uint8)
  %a : Tensor = aten::upsample_nearest1d(%y, %size, %none)
  return (%a))");
  liftLineUpsampling(ir.graph());
  EXPECT_EQ(nodesOfKind(ir.graph(), "aten::upsample_nearest1d").size(), 0);
  ir.check();
}

TEST(KeepViewsWorking, AViewAfterAConvolutionReadsContiguousMemory) {
  Parsed ir(R"(
  # CHECK: aten::contiguous(%a,
  # CHECK-NEXT: aten::view
  %d : Tensor = aten::dequantize(%q)
  %ones : int[] = prim::ListConstruct(%one, %one)
  %a : Tensor = aten::conv2d(%d, %w, %none, %ones, %ones, %ones, %one)
  %b : Tensor = aten::view(%a, %ones)
  return (%b))");
  keepViewsWorking(ir.graph(), Aliasing(ir.graph()));
  ir.check();
}

}  // namespace
}  // namespace jitquant::testing
