// The passes that make pointwise programs and other float ops.
#include "backend/native/passes/passes.h"
#include "native_support.h"

namespace jitquant::testing {
namespace {

using namespace native;

constexpr const char* kSnake = R"(
  %a : Tensor = linear(%x)
  %angle : Tensor = aten::mul(%a, %gains)
  %sine : Tensor = aten::sin(%angle)
  %square : Tensor = aten::pow(%sine, %two)
  %b : Tensor = aten::add(%a, %square, %one))";

TEST(RaisePointwise, AFormulaEndsAtAValueThatOtherCodeReads) {
  Imported whole(c10::str(kSnake, "\n  return (%b)")), cut(c10::str(kSnake, "\n  return (%b, %sine)"));
  EXPECT_EQ(whole.run(raisePointwise).kinds(), "linear pointwise");
  EXPECT_EQ(whole.op<PointwiseOp>().program.operands.size(), 2);
  EXPECT_EQ(cut.run(raisePointwise).kinds(), "linear pointwise pointwise");
}

TEST(RaisePointwise, NeedsFloat32AndUnobservedStrides) {
  EXPECT_EQ(Imported(R"(
  %a : Tensor = linear(%x)
  %b : Tensor = aten::mul(%a, %y)
  return (%b))")
                .run(raisePointwise)
                .kinds(),
            "linear aten::mul");
  Imported observed(c10::str(kSnake, "\n  %stride : int = aten::stride(%b, %zero)\n  return (%stride)"));
  EXPECT_EQ(observed.run(raisePointwise).declined(),
            "formula: later code depends on the strides of its result");
}

TEST(FusePrograms, AVectorForEachChannelBecomesAConstantOfTheEpilogue) {
  Imported ir(c10::str(kSnake, "\n  return (%b)"));
  EXPECT_EQ(ir.run(raisePointwise).run(fuseEpilogues).kinds(), "linear");
  EXPECT_EQ(ir.op<LinearOp>().program.constants.size(), 1);
  EXPECT_TRUE(ir.op<LinearOp>().program.operands.empty());
}

TEST(FusePrograms, ASumReachesALayerThroughAPermute) {
  Imported ir(R"(
  %order : int[] = prim::Constant[value=[0, 3, 1, 2]]()
  %image : Tensor = aten::view(%x, %filter_sizes)
  %a : Tensor = linear(%image)
  %moved : Tensor = aten::permute(%a, %order)
  %b : Tensor = aten::add(%image, %moved, %one)
  return (%b))");
  EXPECT_EQ(ir.run(raisePointwise).run(fuseEpilogues).kinds(),
            "aten::view aten::permute linear aten::permute");
  EXPECT_EQ(ir.op<LinearOp>().combine, runtime::Combine::AddBefore);
}

TEST(FusePrograms, AnImageThatOthersReadGetsAnElementwiseOp) {
  Imported ir(R"(
  %a : Tensor = conv(%x)
  %bent : Tensor = aten::leaky_relu(%a, %scale)
  %b : Tensor = conv(%bent)
  return (%a, %b))");
  EXPECT_EQ(ir.run(raisePointwise).run(fuseEpilogues).kinds(), "conv elementwise conv");
  EXPECT_EQ(ir.op<ElementwiseOp>().activation.kind, runtime::Activation::LeakyRelu);
}

TEST(SpellChannelActivations, PreluNeedsARankAndGluASize) {
  Imported known(R"(
  %a : Tensor = conv(%x)
  %bent : Tensor = aten::prelu(%a, %gains)
  %b : Tensor = aten::glu(%bent, %n1)
  return (%b))");
  EXPECT_EQ(known.run(spellChannelActivations).kinds(), "conv aten::_prelu_kernel aten::glu");
  EXPECT_EQ(known.declined(), "GLU: the size that it halves is not known, or its input changes");
  Imported unknown(R"(
  %a : Tensor = linear(%x)
  %b : Tensor = aten::prelu(%a, %gains)
  %c : Tensor = aten::glu(%a, %n1)
  return (%b, %c))");
  EXPECT_EQ(unknown.run(spellChannelActivations).declined(), "PReLU: the rank of its input is not known");
  EXPECT_EQ(unknown.kinds(), "linear aten::prelu aten::slice aten::slice aten::sigmoid aten::mul");
}

TEST(RaiseMatmuls, NeedsOperandsThatAreNoVectors) {
  Imported ir(R"(
  %a : Tensor = linear(%x)
  %b : Tensor = aten::bmm(%a, %y)
  %c : Tensor = aten::matmul(%b, %w)
  return (%c))");
  EXPECT_EQ(ir.run(raiseMatmuls).kinds(), "linear matmul aten::matmul");
  EXPECT_EQ(ir.declined(), "matmul: the ranks of its operands are not known");
}

TEST(RaiseReductions, TakesSoftmaxAndMeansOfFloat32) {
  Imported ir(R"(
  %last : int[] = prim::Constant[value=[-1]]()
  %a : Tensor = linear(%x)
  %b : Tensor = aten::softmax(%a, %zero, %none)
  %c : Tensor = aten::mean(%b, %last, %true, %none)
  %d : Tensor = aten::softmax(%y, %zero, %none)
  return (%c, %d))");
  EXPECT_EQ(ir.run(raiseReductions).kinds(), "linear softmax reduce aten::softmax");
  EXPECT_TRUE(ir.op<ReduceOp>().keepsDims);
}

}  // namespace
}  // namespace jitquant::testing
