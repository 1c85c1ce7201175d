#pragma once

#include <cstdint>

namespace jitquant::runtime {

// Uninitialized memory that is aligned to a cache line, for workspaces and temporary tensors. Each thread
// keeps up to 32 MB of it for reuse, since fresh memory costs a page fault for every 4 kB.
class Buffer {
 public:
  explicit Buffer(int64_t bytes);
  Buffer(const Buffer&) = delete;
  ~Buffer();

  void* get() const { return block_.data; }

  struct Block {
    void* data;
    int64_t bytes;
  };

 private:
  Block block_;
};

}  // namespace jitquant::runtime
