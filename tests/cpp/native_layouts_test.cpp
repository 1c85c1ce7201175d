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

TEST(SkipEmptyPadding, BranchesOnlyOnAmountsThatAreComputed) {
  Imported ir(R"(
  %a : Tensor = linear(%x)
  %amounts : int[] = aten::size(%y)
  %padded : Tensor = aten::constant_pad_nd(%a, %amounts, %zero)
  %again : Tensor = aten::constant_pad_nd(%padded, %ones, %zero)
  return (%again))");
  EXPECT_EQ(nodesOfKind(ir.run(skipEmptyPadding).graph().script, "prim::If").size(), 1);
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

}  // namespace
}  // namespace jitquant::testing
