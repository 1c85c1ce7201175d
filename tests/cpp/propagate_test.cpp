#include "backend/torch/propagate.h"

#include "backend/torch/torch_backend.h"
#include "compat/propagate.h"
#include "support.h"

namespace jitquant::testing {
namespace {

void checkPropagation(const std::string& body) {
  Parsed ir("\n  %d : Tensor = aten::dequantize(%q)" + body);
  const Aliasing aliasing(ir.graph());
  propagateForFinalize(ir.graph(), {}, at::QEngine::X86, ir.statics(), aliasing);
  dropNeedlessDequantize(ir.graph(), aliasing);
  ir.check();
}

TEST(Propagate, ShapeOpsWorkOnTheQuantizedTensor) {
  checkPropagation(R"(
  # CHECK: aten::unsqueeze(%q,
  # CHECK-NEXT: aten::relu
  # CHECK-NEXT: aten::dequantize
  # CHECK-NEXT: return
  %a : Tensor = aten::unsqueeze(%d, %zero)
  %b : Tensor = aten::relu(%a)
  return (%b))");
}

TEST(Propagate, IndicesAreNotDequantized) {
  checkPropagation(R"(
  # CHECK: aten::max(%q,
  # CHECK-NEXT: aten::dequantize(%values)
  # CHECK-NEXT: return
  %values : Tensor, %indices : Tensor = aten::max(%d, %zero, %true)
  return (%values, %indices))");
}

TEST(Propagate, ABranchResultIsDequantizedAfterTheBranch) {
  checkPropagation(R"(
  # CHECK-NOT: aten::dequantize
  # CHECK: -> (%q)
  # CHECK-NEXT: aten::dequantize(%r)
  %r : Tensor = prim::If(%flag)
    block0():
      %a : Tensor = aten::relu(%d)
      -> (%a)
    block1():
      -> (%d)
  return (%r))");
}

TEST(Propagate, ValueOpsTakeTheGridOfTheirInput) {
  checkPropagation(R"(
  # CHECK: aten::mean
  # CHECK-NEXT: aten::q_scale(%q)
  # CHECK-NEXT: aten::q_zero_point(%q)
  # CHECK-NEXT: prim::dtype(%q)
  # CHECK-NEXT: aten::quantize_per_tensor(%a,
  %a : Tensor = aten::mean(%d, %none)
  return (%a))");
}

TEST(Propagate, EachClampBoundIsRounded) {
  checkPropagation(R"(
  # CHECK-COUNT-2: aten::item
  # CHECK: aten::clamp
  # CHECK: aten::quantize_per_tensor(%a,
  %a : Tensor = aten::clamp(%d, %zero, %other_scale)
  return (%a))");
}

TEST(Propagate, FixedRangeOpsHaveTheirOwnGrid) {
  checkPropagation(R"(
  # CHECK: aten::sigmoid
  # CHECK-NEXT: value=0.00390625
  # CHECK-NEXT: value=0]
  # CHECK: aten::tanh
  # CHECK-NEXT: value=0.0078125
  # CHECK-NEXT: value=128]
  %a : Tensor = aten::sigmoid(%d)
  %b : Tensor = aten::tanh(%a)
  return (%b))");
}

TEST(Propagate, AScalarSumGetsTheGridThatItsKernelDerives) {
  Parsed ir(R"(
  %d : Tensor = aten::dequantize(%q)
  # CHECK: aten::add
  # CHECK-NEXT: value=0.10392
  # CHECK-NEXT: value=0]
  %a : Tensor = aten::add(%d, %one, %one)
  return (%a))");
  const Aliasing aliasing(ir.graph());
  const TorchBackend backend(at::QEngine::X86);
  EXPECT_TRUE(Propagator(backend, ir.statics(), aliasing).throughOp(nodesOfKind(ir.graph(), "aten::add")[0]));
  ir.check();
}

TEST(Propagate, AnOutputThatCanLeaveTheRangeStaysInFloat) {
  checkPropagation(R"(
  # CHECK: aten::leaky_relu(%d,
  # CHECK-NOT: aten::quantize_per_tensor
  %slope : float = prim::Constant[value=3.]()
  %a : Tensor = aten::leaky_relu(%d, %slope)
  return (%a))");
}

TEST(Propagate, TensorsOnDifferentGridsAreStackedInFloat) {
  checkPropagation(R"(
  # CHECK: prim::ListConstruct
  # CHECK-NEXT: aten::dequantize
  # CHECK-NEXT: aten::stack
  # CHECK-NEXT: return
  %yq : Tensor = aten::quantize_per_tensor(%y, %other_scale, %zero, %uint8)
  %e : Tensor = aten::dequantize(%yq)
  %both : Tensor[] = prim::ListConstruct(%d, %e)
  %a : Tensor = aten::stack(%both, %zero)
  return (%a))");
}

TEST(DropNeedlessDequantize, ShapeQueriesReadTheQuantizedTensor) {
  checkPropagation(R"(
  # CHECK-NOT: aten::dequantize
  # CHECK: aten::size(%q)
  %sizes : int[] = aten::size(%d)
  %rank : int = aten::dim(%d)
  %length : int = aten::len(%d)
  %count : int = aten::numel(%d)
  return (%sizes, %rank, %length, %count))");
}

}  // namespace
}  // namespace jitquant::testing
