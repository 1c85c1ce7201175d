#include "compat/replicate.h"

#include "quant/pairs.h"
#include "support.h"

namespace jitquant::testing {
namespace {

TEST(ReplicateDequantize, EachUseHasItsOwnDirectlyBeforeIt) {
  Parsed ir(R"(
  %d : Tensor = aten::dequantize(%q)
  %a : Tensor = aten::sin(%d)
  %b : Tensor = prim::If(%flag)
    block0():
      %c : Tensor = aten::cos(%d)
      -> (%c)
    block1():
      -> (%d)
  return (%a, %b))");
  replicateDequantize(ir.graph());
  const auto copies = nodesOfKind(ir.graph(), "aten::dequantize");
  EXPECT_EQ(copies.size(), 3);
  for (Node* copy : copies) EXPECT_EQ(soleUser(copy->output()), copy->next());
}

TEST(ReplicateDequantize, ATensorThatChangesStaysOne) {
  Parsed ir(R"(
  # CHECK: aten::dequantize
  # CHECK-NOT: aten::dequantize
  %d : Tensor = aten::dequantize(%q)
  %row : Tensor = aten::select(%d, %zero, %zero)
  %ignored : Tensor = aten::zero_(%row)
  return (%d))");
  replicateDequantize(ir.graph());
  ir.check();
}

TEST(ReplicateChooseQParams, EachUserHasItsOwnTriple) {
  Parsed ir(R"(
  %s : float, %z : int = aten::_choose_qparams_per_tensor(%y, %true)
  %yq : Tensor = aten::quantize_per_tensor(%y, %s, %z, %uint8)
  %d : Tensor = aten::dequantize(%yq)
  %a : Tensor = aten::linear(%d, %w, %none)
  %b : Tensor = aten::linear(%d, %x, %none)
  return (%a, %b))");
  replicateChooseQParams(ir.graph());
  std::set<Node*> choices;
  for (Node* linear : nodesOfKind(ir.graph(), "aten::linear")) choices.insert(tripleChoice(linear->input(0)));
  EXPECT_EQ(choices.size(), 2);
  EXPECT_FALSE(choices.contains(nullptr));
  EXPECT_EQ(nodesOfKind(ir.graph(), "aten::_choose_qparams_per_tensor").size(), 2);
}

TEST(ReplicateQuantize, MovesToTheEndOfEveryNestedBranch) {
  Parsed ir(R"(
  %r : Tensor = prim::If(%flag)
    block0():
      %inner : Tensor = prim::If(%flag)
        block0():
          %a : Tensor = aten::sin(%x)
          -> (%a)
        block1():
          -> (%y)
      -> (%inner)
    block1():
      %b : Tensor = aten::cos(%x)
      -> (%b)
  %rq : Tensor = aten::quantize_per_tensor(%r, %scale, %zero, %uint8)
  return (%rq))");
  replicateQuantize(ir.graph());
  removeDeadCode(ir.graph());
  const auto copies = nodesOfKind(ir.graph(), "aten::quantize_per_tensor");
  EXPECT_EQ(copies.size(), 3);
  for (Node* copy : copies) EXPECT_EQ(soleUser(copy->output()), copy->owningBlock()->return_node());
  EXPECT_EQ(ir.graph().outputs()[0]->node()->kind(), prim::If);
}

TEST(ReplicateQuantize, OtherUsersAndOutputsKeepTheFloatValue) {
  Parsed ir(R"(
  %r : Tensor, %s : Tensor = prim::If(%flag)
    block0():
      -> (%x, %y)
    block1():
      -> (%y, %x)
  %sq : Tensor = aten::quantize_per_tensor(%s, %scale, %zero, %uint8)
  return (%r, %s, %sq))");
  replicateQuantize(ir.graph());
  for (Block* arm : nodesOfKind(ir.graph(), "prim::If")[0]->blocks()) {
    for (Value* result : ir.graph().outputs()) {
      EXPECT_EQ(isQuantize(arm->outputs()[result->offset()]->node()), result == ir.graph().outputs()[2]);
    }
  }
}

}  // namespace
}  // namespace jitquant::testing
