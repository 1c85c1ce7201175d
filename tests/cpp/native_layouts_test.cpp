// The passes that turn copies into addressing.
#include "backend/native/passes/passes.h"
#include "backend/native/results.h"
#include "native_support.h"

namespace jitquant::testing {
namespace {

using namespace native;

TEST(FusePadding, ReflectsOnlyIfTheConvolutionAddsNoZeros) {
  const auto body = [](const char* padding) {
    return c10::str(R"(
  %amounts : int[] = prim::Constant[value=[1, 1, 1, 1]]()
  %zeros : int[] = prim::Constant[value=[0, 0]]()
  %a : Tensor = aten::reflection_pad2d(%x, %amounts)
  %b : Tensor = aten::conv2d(%a, %filter, %none, %ones, )",
                    padding, R"(, %ones, %one)
  return (%b))");
  };
  Imported ir(body("%zeros"));
  EXPECT_EQ(ir.run(fusePadding).kinds(), "conv");
  EXPECT_EQ(ir.op<ConvOp>().paddingMode, runtime::PaddingMode::Reflect);
  EXPECT_EQ(Imported(body("%ones")).run(fusePadding).declined(),
            "padding: the convolution pads with zeros too");
}

TEST(RaiseShuffle, AChannelShuffleNeedsARank) {
  Imported ir(R"(
  %a : Tensor = conv(%x)
  %b : Tensor = aten::pixel_shuffle(%a, %two)
  %c : Tensor = aten::channel_shuffle(%a, %two)
  return (%b, %c))");
  EXPECT_EQ(ir.run(fuseEpilogues).kinds(), "conv shuffle aten::channel_shuffle");
  EXPECT_EQ(ir.declined(), "shuffle: the rank of its input is not known");
}

TEST(AssignLayouts, NhwcPassesThroughAPermuteToALinearLayer) {
  Imported ir(R"(
  %order : int[] = prim::Constant[value=[0, 2, 3, 1]]()
  %a : Tensor = conv(%x)
  %moved : Tensor = aten::permute(%a, %order)
  %b : Tensor = linear(%moved)
  return (%b))");
  EXPECT_EQ(ir.run(assignLayouts).op<ConvOp>().outputLayout, Layout::NHWC);
}

TEST(PlaceCatParts, LeavesOutAPartThatTorchReads) {
  Imported ir(R"(
  %channels : int = prim::Constant[value=-3]()
  %a : Tensor = conv(%x)
  %b : Tensor = conv(%a)
  %c : Tensor = conv(%b)
  %parts : Tensor[] = prim::ListConstruct(%c, %b, %a)
  %whole : Tensor = aten::cat(%parts, %channels)
  %pooled : Tensor = aten::max_pool2d(%whole, %twos, %twos, %ones, %ones, %false)
  return (%pooled, %b))");
  ir.run(fuseEpilogues).run(assignLayouts).run(placeCatParts);
  const Destination &first = ir.op<ConvOp>(0).destination, &last = ir.op<ConvOp>(2).destination;
  EXPECT_EQ(std::pair(first.offset, first.total), std::pair(int64_t{8}, int64_t{12}));
  EXPECT_EQ(ir.op<ConvOp>(1).destination.total, 0);
  EXPECT_EQ(last.earlierPart.get(), ir.op<ConvOp>(0).output());
  EXPECT_EQ(last.offset, 0);
}

TEST(NestCats, ExtendsAnEarlierCatWithTheSameFirstParts) {
  Imported ir(R"(
  %channels : int = prim::Constant[value=-3]()
  %a : Tensor = conv(%x)
  %b : Tensor = conv(%a)
  %both : Tensor[] = prim::ListConstruct(%a, %b)
  %first : Tensor = aten::cat(%both, %channels)
  %more : Tensor[] = prim::ListConstruct(%a, %b, %b)
  %second : Tensor = aten::cat(%more, %channels)
  %others : Tensor[] = prim::ListConstruct(%a, %a, %b, %b)
  %third : Tensor = aten::cat(%others, %channels)
  return (%first, %second, %third))");
  ir.run(fuseEpilogues).run(nestCats);
  EXPECT_EQ(ir.op<CatOp>(1).parts.front().get(), ir.op<CatOp>(0).output());
  EXPECT_EQ(ir.op<CatOp>(2).parts.size(), 4);
}

TEST(UntransposeAttention, PutsTheWeightsFirst) {
  Imported ir(R"(
  %a : Tensor = linear(%x)
  %scores : Tensor = aten::bmm(%a, %y)
  %weights : Tensor = aten::softmax(%scores, %n1, %none)
  %turned : Tensor = aten::transpose(%weights, %n1, %n2)
  %b : Tensor = aten::bmm(%w, %turned)
  return (%b))");
  EXPECT_EQ(ir.run(untransposeAttention).run(raiseAttention).graph().ops<AttentionOp>().size(), 1);
}

TEST(ViewRelativeShifts, NeedsThePaddedRowToBeDropped) {
  for (const auto& [start, branches] : {std::pair{"%one", 1}, std::pair{"%zero", 0}}) {
    Imported ir(c10::str(R"(
  %left : int[] = prim::Constant[value=[1, 0]]()
  %a : Tensor = linear(%x)
  %padded : Tensor = aten::constant_pad_nd(%a, %left, %zero)
  %turned : Tensor = aten::view(%padded, %matrix_sizes)
  %rest : Tensor = aten::slice(%turned, %n2, )",
                         start, R"(, %none, %one)
  %restored : Tensor = aten::view(%rest, %matrix_sizes)
  %shifted : Tensor = aten::slice(%restored, %n1, %none, %two, %one)
  %b : Tensor = aten::exp(%shifted)
  return (%b))"));
    EXPECT_EQ(nodesOfKind(ir.run(viewRelativeShifts).graph().script, "aten::as_strided").size(), branches);
  }
}

TEST(SkipIdleCopies, BranchesOnlyOnAmountsThatAreComputed) {
  Imported ir(R"(
  %a : Tensor = linear(%x)
  %amounts : int[] = aten::size(%y)
  %padded : Tensor = aten::constant_pad_nd(%a, %amounts, %zero)
  %again : Tensor = aten::constant_pad_nd(%padded, %ones, %zero)
  return (%again))");
  EXPECT_EQ(nodesOfKind(ir.run(skipIdleCopies).graph().script, "prim::If").size(), 1);
}

TEST(ProtectResults, CopiesOnlyWhatFollowsAChangedLayout) {
  Imported ir(R"(
  %a : Tensor = conv(%x)
  %b : Tensor = aten::erfc(%a)
  %c : Tensor = conv(%y)
  %both : (Tensor, Tensor) = prim::TupleConstruct(%b, %c)
  return (%both))");
  ir.op<ConvOp>().outputLayout = Layout::NHWC;
  EXPECT_EQ(ir.run(protectResults).kinds(), "conv aten::erfc conv aten::contiguous");
}

TEST(RaiseAttention, RegroupsTheScoresOnlyIfTheirMatrixStays) {
  const auto body = [](const char* sizes) {
    return c10::str(R"(
  %grouped_sizes : int[] = prim::Constant[value=)",
                    sizes, R"(]()
  %a : Tensor = linear(%x)
  %heads : Tensor = aten::view(%a, %filter_sizes)
  %scores : Tensor = aten::matmul(%heads, %heads)
  %grouped : Tensor = aten::view(%scores, %grouped_sizes)
  %masked : Tensor = aten::add(%grouped, %y, %one)
  %back : Tensor = aten::view(%masked, %filter_sizes)
  %weights : Tensor = aten::softmax(%back, %n1, %none)
  %b : Tensor = aten::matmul(%weights, %heads)
  return (%b))");
  };
  EXPECT_EQ(Imported(body("[2, 2, 4, 3, 3]")).run(raiseAttention).graph().ops<AttentionOp>().size(), 1);
  EXPECT_EQ(Imported(body("[4, 4, 9]")).run(raiseAttention).declined(),
            "attention: a reshape of its scores is not known to keep their rows and columns");
}

TEST(RaiseRearrangements, TakesARollButNotAPermutationOfHeads) {
  Imported ir(R"(
  %a : Tensor = linear(%x)
  %heads : Tensor = aten::view(%a, %filter_sizes)
  %moved : Tensor = aten::transpose(%heads, %one, %two)
  %flat : Tensor = aten::flatten(%moved, %two, %n1)
  %rolled : Tensor = aten::roll(%flat, %ones, %twos)
  return (%flat, %rolled))");
  EXPECT_EQ(ir.run(raiseRearrangements).kinds(), "linear aten::view aten::transpose aten::flatten rearrange");
}

TEST(RaiseGathers, NarrowsAProductThatNothingElseReads) {
  const auto body = [](const char* results) {
    return c10::str(R"(
  %a : Tensor = linear(%x)
  %product : Tensor = aten::bmm(%a, %y)
  %b : Tensor = aten::gather(%product, %n1, %w, %false)
  return )",
                    results);
  };
  Imported alone(body("(%b)")), shared(body("(%b, %product)"));
  EXPECT_TRUE(is(alone.run(raiseMatmuls).run(raiseGathers).op<MatmulOp>().matrix->node(), "aten::slice"));
  EXPECT_EQ(shared.run(raiseMatmuls).run(raiseGathers).kinds(), "linear matmul gather");
}

TEST(ShareCatQParams, TheLayerAfterACatTakesThoseOfAPartUnlessTheyAreFarOff) {
  for (const auto& [given, wanted] : {std::pair{0.2F, 0.2F}, std::pair{0.9F, 0.1F}}) {
    Imported ir(R"(
  %channels : int = prim::Constant[value=-3]()
  %own_filter : Tensor = aten::mul(%filter, %two)
  %a : Tensor = conv(%x)
  %parts : Tensor[] = prim::ListConstruct(%a)
  %whole : Tensor = aten::cat(%parts, %channels)
  %b : Tensor = aten::conv2d(%whole, %own_filter, %none, %ones, %ones, %ones, %one)
  return (%b))");
    ConvOp& part = ir.run(fuseEpilogues).run(assignLayouts).run(quantizeEdges).op<ConvOp>(0);
    part.outputQParams = Builder::before(part.node).constant(at::full({2, 4}, given));
    Value* read = ir.run(shareCatQParams).op<ConvOp>(1).inputQParams;
    EXPECT_FLOAT_EQ((*ir.graph().statics.tensor(read))[0][0].item<float>(), wanted);
  }
}

TEST(MoveAttentionIntoBranches, GivesEachArmAWholeFormula) {
  const auto body = [](const char* results) {
    return c10::str(R"(
  %a : Tensor = linear(%x)
  %heads : Tensor = aten::view(%a, %filter_sizes)
  %scores : Tensor = aten::matmul(%heads, %heads)
  %either : Tensor = prim::If(%flag)
    block0():
      %masked : Tensor = aten::add(%scores, %y, %one)
      -> (%masked)
    block1():
      -> (%scores)
  %weights : Tensor = aten::softmax(%either, %n1, %none)
  %b : Tensor = aten::matmul(%weights, %heads)
  return )",
                    results);
  };
  for (const auto& [results, count] : {std::pair{"(%b)", 2}, std::pair{"(%b, %scores)", 0}}) {
    Imported ir(body(results));
    EXPECT_EQ(ir.run(moveAttentionIntoBranches).run(raiseAttention).graph().ops<AttentionOp>().size(), count);
  }
}

}  // namespace
}  // namespace jitquant::testing
