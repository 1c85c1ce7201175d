#include "support.h"

namespace jitquant::runtime {
namespace {

TEST(Isas, SayWhichOnesWereTried) {
  for (const Isa& isa : testedIsas())
    std::cout << isa.name << (isa.isUsable() ? ": tried\n" : ": not on this CPU\n");
  EXPECT_TRUE(allIsas().front().isUsable());
}

TEST(Isas, AWrongGemmIsNoticed) {
  const Kernels& right = *allIsas().front().kernels;
  Kernels wrong = right;
  wrong.linear.run = [](const LinearParams&, const Schedule&, void*, Range) {};
  EXPECT_TRUE(agreeOnOneGemm(right, right));
  EXPECT_FALSE(agreeOnOneGemm(right, wrong));
}

TEST(Isas, ACapChoosesTheBestThatRunsUpToIt) {
  bool (*yes)() = [] { return true; }, (*no)() = [] { return false; };
  const std::vector<Isa> isas{
      {"a", nullptr, yes}, {"b", nullptr, yes}, {"c", nullptr, no}, {"d", nullptr, yes}};
  EXPECT_EQ(chooseIsa(isas, "").name, "d");
  EXPECT_EQ(chooseIsa(isas, "c").name, "b");
  EXPECT_EQ(chooseIsa(isas, "a").name, "a");
  EXPECT_THROW(chooseIsa(isas, "e"), std::runtime_error);
}

}  // namespace
}  // namespace jitquant::runtime
