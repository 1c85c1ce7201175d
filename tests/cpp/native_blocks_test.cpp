#include "backend/native/passes/passes.h"
#include "native_support.h"

namespace jitquant::testing {
namespace {

using namespace native;

// The convolutions in each block, after these lines that follow an expanding and a depthwise one.
std::string blocksOf(const std::string& between, const std::string& after, std::string* declined = nullptr) {
  Imported ir(R"(
  %groups : int = prim::Constant[value=4]()
  %window_sizes : int[] = prim::Constant[value=[4, 1, 3, 3]]()
  %windows : Tensor = aten::ones(%window_sizes, %none, %none, %none, %none)
  %a : Tensor = conv(%x))" +
              between + R"(
  %b : Tensor = aten::conv2d(%a, %windows, %none, %ones, %ones, %ones, %groups)
  %c : Tensor = conv(%b))" +
              after);
  ir.run(fuseEpilogues).run(assignLayouts).run(quantizeEdges).run(fuseConvBlocks);
  if (declined) *declined = ir.declined();
  std::string text;
  for (const ConvOp* op : ir.graph().ops<ConvOp>())
    text += !op->isInBlock ? "-" : std::to_string(op->earlierInBlock.size());
  return text;
}

TEST(FuseConvBlocks, TakesTheNeighboursThatNothingElseReads) {
  EXPECT_EQ(blocksOf("", "\n  return (%c)"), "002");
  EXPECT_EQ(blocksOf("", "\n  return (%c, %a)"), "-01");
  EXPECT_EQ(blocksOf("", "\n  return (%c, %b)"), "01-");
  EXPECT_EQ(blocksOf("", "\n  return (%c, %a, %b)"), "---");
}

TEST(FuseConvBlocks, DeclinesIfItsInputIsWrittenMeanwhile) {
  std::string declined;
  EXPECT_EQ(blocksOf("\n  %y : Tensor = aten::relu_(%x)", "\n  return (%c, %y)", &declined), "---");
  EXPECT_NE(declined.find("may be written"), std::string::npos);
}

}  // namespace
}  // namespace jitquant::testing
