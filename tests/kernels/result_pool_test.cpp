#include "runtime/operators/result_pool.h"

#include "support.h"

namespace jitquant::runtime {
namespace {

TEST(ResultPool, ReusesABlockOnlyForAResultThatFillsHalfOfIt) {
  const PooledBlock first = takeFromPool(8 * kMinPooledBytes + 1);
  giveToPool(first);
  const PooledBlock small = takeFromPool(kMinPooledBytes), grown = takeFromPool(8 * kMinPooledBytes + 1000),
                    another = takeFromPool(first.bytes);
  EXPECT_EQ(small.bytes, kMinPooledBytes);
  EXPECT_EQ(grown.data, first.data);
  EXPECT_NE(another.data, first.data);
  for (const PooledBlock& block : {small, grown, another}) giveToPool(block);
}

TEST(ResultPool, GivesEachThreadItsOwnBlock) {
  std::vector<std::jthread> threads;
  for (uint8_t own = 0; own < 4; ++own) {
    threads.emplace_back([own] {
      for (int64_t i = 0; i < 50; ++i) {
        const PooledBlock block = takeFromPool((1 + i % 3) * kMinPooledBytes);
        const std::span bytes(static_cast<uint8_t*>(block.data), block.bytes);
        std::ranges::fill(bytes, own);
        std::this_thread::yield();
        EXPECT_EQ(std::ranges::count(bytes, own), block.bytes);
        giveToPool(block);
      }
    });
  }
}

}  // namespace
}  // namespace jitquant::runtime
