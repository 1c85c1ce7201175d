#include "runtime/operators/buffer.h"

#include <algorithm>
#include <new>
#include <vector>

#include "runtime/check.h"
#include "runtime/kernels.h"

namespace jitquant::runtime {
namespace {

constexpr std::align_val_t kAlignment{kCacheLine};

class BlockCache {
 public:
  BlockCache() { blocks_.reserve(kMaxBlocks + 1); }
  BlockCache(const BlockCache&) = delete;
  ~BlockCache() {
    for (const Buffer::Block& block : blocks_) ::operator delete(block.data, kAlignment);
  }

  Buffer::Block take(int64_t bytes) {
    const auto found = std::ranges::lower_bound(blocks_, bytes, {}, &Buffer::Block::bytes);
    if (found == blocks_.end()) {
      void* data = ::operator new(bytes, kAlignment, std::nothrow);
      check(data, "not enough memory for a buffer of ", bytes, " bytes");
      return {data, bytes};
    }
    const Buffer::Block block = *found;
    blocks_.erase(found);
    bytes_ -= block.bytes;
    return block;
  }

  // The smallest blocks go first, since a larger one can stand in for them.
  void give(const Buffer::Block& block) {
    if (block.bytes > kMaxBytes) return ::operator delete(block.data, kAlignment);
    blocks_.insert(std::ranges::lower_bound(blocks_, block.bytes, {}, &Buffer::Block::bytes), block);
    for (bytes_ += block.bytes; bytes_ > kMaxBytes || blocks_.size() > kMaxBlocks;
         blocks_.erase(blocks_.begin())) {
      bytes_ -= blocks_.front().bytes;
      ::operator delete(blocks_.front().data, kAlignment);
    }
  }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr int64_t kMaxBytes = -1;  // each block has its exact size, so that an overrun is seen
#else
  static constexpr int64_t kMaxBytes = 32 << 20;
#endif
  static constexpr size_t kMaxBlocks = 8;

  std::vector<Buffer::Block> blocks_;  // by size
  int64_t bytes_ = 0;
};

thread_local BlockCache blockCache;

}  // namespace

Buffer::Buffer(int64_t bytes) : block_(bytes > 0 ? blockCache.take(bytes) : Block{}) {}

Buffer::~Buffer() {
  if (block_.data) blockCache.give(block_);
}

}  // namespace jitquant::runtime
