#include "support.h"

namespace jitquant::runtime {
namespace {

TEST(Paths, SayWhichOnesWereTried) {
  for (const Path& path : testedPaths())
    std::cout << path.name << (path.runsHere ? ": tried\n" : ": not on this CPU\n");
  EXPECT_TRUE(allPaths().front().runsHere);
}

TEST(Paths, ACapChoosesTheBestThatRunsUpToIt) {
  const std::vector<Path> paths{
      {"a", nullptr, true}, {"b", nullptr, true}, {"c", nullptr, false}, {"d", nullptr, true}};
  EXPECT_EQ(choosePath(paths, "").name, "d");
  EXPECT_EQ(choosePath(paths, "c").name, "b");
  EXPECT_EQ(choosePath(paths, "a").name, "a");
  EXPECT_THROW(choosePath(paths, "e"), std::runtime_error);
}

}  // namespace
}  // namespace jitquant::runtime
