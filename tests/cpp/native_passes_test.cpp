#include "backend/native/emit.h"
#include "backend/native/pack_weights.h"
#include "backend/native/passes/passes.h"
#include "native_support.h"

namespace jitquant::testing {
namespace {

using namespace native;

TEST(NativeGraph, APortFollowsItsValueAndCanBeCleared) {
  Imported ir(R"(
  %a : Tensor = conv(%x)
  return (%a))");
  ConvOp& conv = ir.op<ConvOp>();
  Value *x = conv.input, *y = ir.graph().script.inputs()[1], *weight = conv.weights.weight;
  ir.graph().replaceUses(x, y);
  EXPECT_EQ(conv.input.get(), y);
  conv.input = nullptr;
  EXPECT_EQ(conv.weights.weight.get(), weight);
  EXPECT_THROW(verifyGraph(ir.graph(), "a test"), std::logic_error);
}

TEST(NativeGraph, TheVerifierFindsAnotherFormatAndAUInt8TensorThatTorchReads) {
  Imported ir(R"(
  %a : Tensor = conv(%x)
  return (%a))");
  ConvOp& conv = ir.op<ConvOp>();
  conv.weightType = WeightType::Float32;
  EXPECT_THROW(verifyGraph(ir.graph(), "a test"), std::logic_error);
  conv.weightType = WeightType::Int8;
  EXPECT_NO_THROW(verifyGraph(ir.graph(), "a test"));
  conv.outputLayout = Layout::NHWC;
  conv.outputQParams = conv.inputQParams;
  EXPECT_THROW(verifyGraph(ir.graph(), "a test"), std::logic_error);
  EXPECT_THROW(verifyEmitted(ir.graph().script), std::logic_error);
}

TEST(NativeGraph, StridesAreObservedThroughListsAndBranchesButNotThroughALayer) {
  Imported ir(R"(
  %a : Tensor = conv(%x)
  %b : Tensor = conv(%a)
  %list : Tensor[] = prim::ListConstruct()
  %same : Tensor[] = aten::append(%list, %b)
  %c : Tensor = prim::If(%flag)
    block0():
      %item : Tensor = aten::__getitem__(%list, %zero)
      -> (%item)
    block1():
      -> (%y)
  %stride : int = aten::stride(%c, %one)
  return (%stride))");
  EXPECT_FALSE(ir.graph().isLayoutObserved(ir.op<ConvOp>(0).output()));
  EXPECT_TRUE(ir.graph().isLayoutObserved(ir.op<ConvOp>(1).output()));
}

TEST(RaiseNorms, FindsASpelledRmsNormOverTheLastDimensionOnly) {
  const auto body = [](const char* dim) {
    return c10::str(R"(
  %a : Tensor = linear(%x)
  %dims : int[] = prim::Constant[value=[)",
                    dim, R"(]]()
  %square : Tensor = aten::mul(%a, %a)
  %mean : Tensor = aten::mean(%square, %dims, %true, %none)
  %sum : Tensor = aten::add(%mean, %scale, %one)
  %root : Tensor = aten::rsqrt(%sum)
  %b : Tensor = aten::mul(%a, %root)
  return (%b))");
  };
  Imported last(body("-1")), first(body("0"));
  EXPECT_EQ(last.run(raiseNorms).kinds(), "linear norm");
  EXPECT_EQ(last.op<NormOp>().norm.kind, runtime::Norm::Rms);
  EXPECT_EQ(last.op<NormOp>().norm.eps, 0.1);
  EXPECT_EQ(first.run(raiseNorms).declined(), "norm: it is not known to be over the last dimension");
}

constexpr const char* kAttention = R"(
  %a : Tensor = linear(%x)
  %heads : Tensor = aten::view(%a, %filter_sizes)
  %keys : Tensor = aten::transpose(%heads, %n1, %n2)
  %scores : Tensor = aten::matmul(%heads, %keys)
  %scaled : Tensor = aten::mul(%scores, %scale)
  %masked : Tensor = aten::add(%scaled, %y, %one)
  %weights : Tensor = aten::softmax(%masked, %n1, %none)
  %b : Tensor = aten::matmul(%weights, %heads))";

TEST(RaiseAttention, TakesTheScaleTheMaskAndTheKeysBeforeTheirTranspose) {
  Imported ir(c10::str(kAttention, "\n  return (%b)"));
  EXPECT_EQ(ir.run(raiseAttention).kinds(), "linear aten::view attention");
  const AttentionOp& op = ir.op<AttentionOp>();
  EXPECT_EQ(op.key.get(), op.input.get());
  EXPECT_EQ(op.masking, runtime::Masking::Add);
  EXPECT_EQ(ir.graph().number(op.scale), 0.1);
}

TEST(RaiseAttention, DeclinesIfItsWeightsAreRead) {
  Imported ir(c10::str(kAttention, "\n  return (%b, %weights)"));
  EXPECT_EQ(ir.run(raiseAttention).declined(), "attention: other code reads its scores or its weights");
  EXPECT_TRUE(ir.graph().ops<AttentionOp>().empty());
}

TEST(RaiseRope, NeedsTheTwoHalves) {
  const auto body = [](const char* split) {
    return c10::str(R"(
  %rows : Tensor = aten::view(%x, %matrix_sizes)
  %a : Tensor = linear(%rows)
  %low : Tensor = aten::slice(%a, %n1, %none, )",
                    split, R"(, %one)
  %high : Tensor = aten::slice(%a, %n1, )",
                    split, R"(, %none, %one)
  %negated : Tensor = aten::neg(%high)
  %halves : Tensor[] = prim::ListConstruct(%negated, %low)
  %turned : Tensor = aten::cat(%halves, %n1)
  %first : Tensor = aten::mul(%a, %gains)
  %second : Tensor = aten::mul(%turned, %gains)
  %b : Tensor = aten::add(%first, %second, %one)
  return (%b))");
  };
  EXPECT_EQ(Imported(body("%two")).run(raiseRope).kinds(), "aten::view linear rotate");
  EXPECT_EQ(Imported(body("%one")).run(raiseRope).declined(),
            "RoPE: it does not swap the two halves of the last dimension");
}

TEST(SkipContiguous, ALayerReadsTheStridedTensor) {
  Imported ir(R"(
  %a : Tensor = aten::contiguous(%x, %zero)
  %b : Tensor = linear(%a)
  return (%b))");
  EXPECT_EQ(ir.run(skipContiguous).kinds(), "linear");
}

TEST(FusePadding, AddsZerosToTheWindowButDoesNotCrop) {
  const auto body = [](const char* amounts) {
    return c10::str(R"(
  %amounts : int[] = prim::Constant[value=)",
                    amounts, R"(]()
  %a : Tensor = aten::constant_pad_nd(%x, %amounts, %zero)
  %b : Tensor = conv(%a)
  return (%b))");
  };
  Imported ir(body("[0, 2]"));
  EXPECT_EQ(ir.run(fusePadding).kinds(), "conv");
  EXPECT_EQ(ir.op<ConvOp>().geometry.windows.back().after, 3);
  EXPECT_EQ(Imported(body("[0, -1]")).run(fusePadding).declined(), "padding: it crops");
}

constexpr const char* kScaledNorm = R"(
  %a : Tensor = linear(%x)
  %normed : Tensor = aten::layer_norm(%a, %four, %gains, %gains, %scale, %false)
  %twice : Tensor = aten::mul(%gains, %two)
  %scaled : Tensor = aten::mul(%normed, %twice)
  %b : Tensor = linear(%scaled))";

TEST(FuseChannelScaling, JoinsTheAffineOfANorm) {
  Imported ir(c10::str(kScaledNorm, "\n  return (%b)"));
  EXPECT_EQ(ir.run(raiseNorms).run(fuseChannelScaling).kinds(), "linear norm linear");
  EXPECT_TRUE(ir.graph().statics.tensor(ir.op<NormOp>().norm.affine)->equal(at::full({2, 4}, 2.0)));
}

TEST(FuseNormIntoLinear, OnlyIfNothingElseReadsTheNorm) {
  Imported alone(c10::str(kScaledNorm, "\n  return (%b)")),
      shared(c10::str(kScaledNorm, "\n  return (%b, %scaled)"));
  for (Imported* ir : {&alone, &shared}) ir->run(raiseNorms).run(fuseChannelScaling).run(fuseNormIntoLinear);
  EXPECT_EQ(alone.kinds(), "linear linear");
  EXPECT_EQ(alone.op<LinearOp>(1).prologue.kind, runtime::Norm::Layer);
  EXPECT_EQ(shared.declined(), "norm: other ops than linear layers read it too");
}

TEST(FuseEpilogues, AStrideStopsOnlyTheSumThatItCanSee) {
  Imported ir(R"(
  %a : Tensor = conv(%x)
  %first : Tensor = aten::add(%a, %x, %one)
  %relu : Tensor = aten::relu(%first)
  %b : Tensor = conv(%relu)
  %second : Tensor = aten::add(%b, %x, %one)
  %stride : int = aten::stride(%second, %one)
  return (%stride))");
  EXPECT_EQ(ir.run(fuseEpilogues).kinds(), "conv conv aten::add aten::stride");
  EXPECT_EQ(ir.op<ConvOp>().combine, runtime::Combine::AddBefore);
  EXPECT_EQ(ir.op<ConvOp>().activation.kind, runtime::Activation::Clamp);
  EXPECT_EQ(ir.declined(), "epilogue: later code depends on the strides of its result");
}

TEST(FuseEpilogues, FindsASpelledActivation) {
  Imported ir(R"(
  %a : Tensor = linear(%x)
  %gate : Tensor = aten::sigmoid(%a)
  %b : Tensor = aten::mul(%gate, %a)
  return (%b))");
  EXPECT_EQ(ir.run(fuseEpilogues).kinds(), "linear");
  EXPECT_EQ(ir.op<LinearOp>().activation.kind, runtime::Activation::Silu);
}

constexpr const char* kImageOps = R"(
  %a : Tensor = conv(%x)
  %pooled : Tensor = aten::max_pool2d(%a, %twos, %twos, %ones, %ones, %false)
  %normed : Tensor = aten::group_norm(%pooled, %two, %gains, %gains, %scale, %false)
  %resized : Tensor = aten::upsample_nearest2d(%normed, %twos, %none)
  %parts : Tensor[] = prim::ListConstruct(%resized, %a))";

TEST(FuseEpilogues, RaisesTheImageOpsAfterAConvolution) {
  Imported ir(c10::str(kImageOps, "\n  %b : Tensor = aten::cat(%parts, %one)\n  return (%b)"));
  EXPECT_EQ(ir.run(fuseEpilogues).kinds(), "conv pool group_norm resize cat");
  EXPECT_EQ(ir.op<GroupNormOp>().groups, 2);
  Imported rows(c10::str(kImageOps, "\n  %b : Tensor = aten::cat(%parts, %two)\n  return (%b)"));
  EXPECT_EQ(rows.run(fuseEpilogues).kinds(), "conv pool group_norm resize aten::cat");
}

TEST(AssignLayouts, NhwcBetweenOpsAndNchwForTheCaller) {
  Imported ir(R"(
  %a : Tensor = conv(%x)
  %b : Tensor = conv(%a)
  return (%b))");
  ir.run(assignLayouts);
  EXPECT_EQ(ir.graph().infoOf(ir.op<ConvOp>(0).output()).layout, Layout::NHWC);
  EXPECT_EQ(ir.graph().infoOf(ir.op<ConvOp>(1).output()).layout, Layout::NCHW);
}

constexpr const char* kPoolBetweenConvs = R"(
  %a : Tensor = conv(%x)
  %pooled : Tensor = aten::max_pool2d(%a, %twos, %twos, %ones, %ones, %false)
  %b : Tensor = conv(%pooled))";

TEST(QuantizeEdges, QParamsPassBackThroughAMaxPool) {
  Imported ir(c10::str(kPoolBetweenConvs, "\n  return (%b)"));
  ir.run(fuseEpilogues).run(assignLayouts).run(quantizeEdges);
  const TensorInfo edge = ir.graph().infoOf(ir.op<ConvOp>(0).output());
  ASSERT_EQ(edge.dtype, DType::UInt8);
  EXPECT_EQ(ir.graph().statics.identity(edge.qparams),
            ir.graph().statics.identity(ir.op<ConvOp>(1).inputQParams));
  EXPECT_EQ(ir.graph().infoOf(ir.op<ConvOp>(1).output()).dtype, DType::Float32);
}

TEST(QuantizeEdges, AReturnedTensorStaysFloat) {
  Imported ir(c10::str(kPoolBetweenConvs, "\n  return (%b, %pooled)"));
  EXPECT_EQ(ir.run(fuseEpilogues).run(assignLayouts).run(quantizeEdges).declined(),
            "int8 result: it is also returned, or read in float");
  EXPECT_FALSE(ir.op<PoolOp>().outputQParams);
}

TEST(EmitCalls, EachOpBecomesACallAndNamesItsLayersKernel) {
  Imported ir(c10::str(kPoolBetweenConvs, "\n  return (%b)"));
  ir.run(fuseEpilogues).run(assignLayouts).run(quantizeEdges);
  WeightPacker(ir.graph().statics, /*isOnDevice=*/false).pack(ir.graph());
  emitCalls(ir.graph());
  EXPECT_NO_THROW(verifyEmitted(ir.graph().script));
  EXPECT_EQ(nodesOfKind(ir.graph().script, "jitquant::conv").size(), 2);
  EXPECT_EQ(nodesOfKind(ir.graph().script, "jitquant::pack_weight").size(), 0);
  EXPECT_EQ(ir.layers()[0].report.kernel, "jitquant::conv");
}

}  // namespace
}  // namespace jitquant::testing
