#include "runtime/operators/result_pool.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdlib>
#include <mutex>
#include <vector>

#include "runtime/kernels.h"

namespace jitquant::runtime {
namespace {

// No thread waits for the lock: one that is forked while another holds it would wait for ever.
struct ResultPool {
  std::mutex mutex;
  std::vector<PooledBlock> idle;  // the last one is the most likely to be in the cache
  int64_t idleBytes = 0, peakBytes = 0;
  std::atomic<int64_t> usedBytes = 0;
};

// It is never destroyed, since tensors can outlive static objects.
ResultPool& resultPool() {
  static auto& pool = *new ResultPool;
  return pool;
}

PooledBlock freshBlock(int64_t bytes) {
  constexpr int64_t kHugePage = 2 << 20;
  // A result that grows from call to call, as a KV cache does, still fits a block that is up to 1/8 larger.
  bytes = roundUp(bytes, static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)) / 8));
  auto* data = static_cast<uint8_t*>(std::aligned_alloc(kCacheLine, bytes));
#ifdef __linux__
  const int64_t skipped = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(data) % kHugePage);
  if (data && bytes >= 2 * kHugePage)
    madvise(data + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
  return {data, bytes};
}

PooledBlock idleBlock(ResultPool& pool, int64_t bytes) {
  const std::unique_lock lock(pool.mutex, std::try_to_lock);
  if (!lock) return {};
  const auto found = std::find_if(pool.idle.rbegin(), pool.idle.rend(), [&](const PooledBlock& block) {
    return block.bytes >= bytes && block.bytes / 2 <= bytes;
  });
  if (found == pool.idle.rend()) return {};
  const PooledBlock block = *found;
  pool.idle.erase(std::next(found).base());
  pool.idleBytes -= block.bytes;
  return block;
}

}  // namespace

PooledBlock takeFromPool(int64_t bytes) {
  ResultPool& pool = resultPool();
  PooledBlock block = idleBlock(pool, bytes);
  if (!block.data) block = freshBlock(bytes);
  if (block.data) pool.usedBytes += block.bytes;
  return block;
}

void giveToPool(PooledBlock block) {
  constexpr int64_t kMaxIdleBytes = 256 << 20;
  ResultPool& pool = resultPool();
  const int64_t used = pool.usedBytes.fetch_sub(block.bytes);
  const std::unique_lock lock(pool.mutex, std::try_to_lock);
  if (!lock || block.bytes > kMaxIdleBytes) return std::free(block.data);
  pool.peakBytes = std::max(pool.peakBytes, used);
  pool.idle.push_back(block);
  pool.idleBytes += block.bytes;
  // A network's early and late layers have blocks of different sizes, which add up to about twice the
  // largest.
  while (pool.idleBytes > std::min(kMaxIdleBytes, 3 * pool.peakBytes)) {
    pool.idleBytes -= pool.idle.front().bytes;
    std::free(pool.idle.front().data);
    pool.idle.erase(pool.idle.begin());
  }
}

}  // namespace jitquant::runtime
