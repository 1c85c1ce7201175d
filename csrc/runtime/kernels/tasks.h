// Scratch memory, and sharing a job among threads.
#pragma once

#include <new>

#include "runtime/jobs.h"
#include "runtime/vec/vec.h"

namespace jitquant::runtime {
namespace {

constexpr int64_t kCacheLine = 64;

constexpr int64_t least(int64_t a, int64_t b) {
  return a < b ? a : b;
}
constexpr int64_t most(int64_t a, int64_t b) {
  return a > b ? a : b;
}

template <int Value>
struct Constant {
  static constexpr int value = Value;
};

// Calls `body` with `count`, which is from 1 to Most, as a type.
template <int Most, typename Body>
inline void withConstant(int64_t count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return withConstant<Most - 1>(count, body);
  }
  body(Constant<Most>());
}

// Uninitialized, and aligned to a cache line. A small job would spend much of its time on the heap.
template <typename T>
class Scratch {
 public:
  explicit Scratch(int64_t count)
      : block_(count * sizeof(T) > sizeof(small_) ? ::operator new(count * sizeof(T) + kCacheLine) : nullptr),
        data_(reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(block_ ? block_ : small_) + kCacheLine - 1) &
                                   -kCacheLine)) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    if (block_) ::operator delete(block_);
  }

  T* get() const { return data_; }

 private:
#ifdef __SANITIZE_ADDRESS__
  alignas(kCacheLine) uint8_t small_[1];  // so that an overrun is seen
#else
  alignas(kCacheLine) uint8_t small_[4 << 10];
#endif
  void* block_;
  T* data_;
};

// `work` counts vector operations. Waking a thread costs about as much as this many.
inline int64_t threadsFor(int64_t work, const Threads& threads) {
  constexpr int64_t kWorkOfThread = 40000;
  return most(1, least(threads.count, work / kWorkOfThread));
}

// Calls `body(begin, end)` on ranges that together make [0, tasks).
template <typename Body>
void share(int64_t tasks, int64_t work, const Threads& threads, Body body) {
  const int64_t count = least(tasks, threadsFor(work, threads));
  if (count == 1) body(0, tasks);
  if (count <= 1) return;
  auto shares = [&](int64_t begin, int64_t end) { body(tasks * begin / count, tasks * end / count); };
  threads.run(
      count,
      [](int64_t begin, int64_t end, void* context) {
        (*static_cast<decltype(shares)*>(context))(begin, end);
      },
      &shares);
}

}  // namespace
}  // namespace jitquant::runtime
