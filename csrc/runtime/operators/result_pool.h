// Memory for large results. The C library gives such blocks back to the system when they are freed, and
// faulting them in again can take longer than the kernel that fills them.
#pragma once

#include <cstdint>

namespace jitquant::runtime {

// The C library reuses smaller blocks by itself.
constexpr int64_t kMinPooledBytes = 128 << 10;

struct PooledBlock {
  void* data;  // null if there is not enough memory
  int64_t bytes;
};

// Any thread can give back a block that another took. The pool keeps up to three times what was ever in use
// at once, and at most 256 MB.
PooledBlock takeFromPool(int64_t bytes);
void giveToPool(PooledBlock block);

}  // namespace jitquant::runtime
