// What all kernels share: their workspace, and their entry in the table. A kernel is a class:
//
//   class ExampleKernel {
//    public:
//     ExampleKernel(const ExampleParams&, int64_t maxThreads, Workspace&);  // takes its buffers, writes none
//     int64_t tasks() const;
//     int64_t work() const;     // roughly, the vector operations of all tasks
//     void run(Range tasks);
//   };
#pragma once

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include "runtime/kernels.h"
#include "runtime/vec/vec.h"

namespace jitquant::runtime {
namespace {

// Hands out buffers that are aligned to a cache line. Without memory, it only adds up their sizes.
class Workspace {
 public:
  explicit Workspace(void* memory = nullptr) : memory_(static_cast<uint8_t*>(memory)) {}
  Workspace(const Workspace&) = delete;

  template <typename T>
  T* take(int64_t count) {
    uint8_t* buffer = memory_ ? memory_ + used_ : nullptr;
    const int64_t bytes = count * static_cast<int64_t>(sizeof(T));
    used_ += roundUp(bytes, kCacheLine) + kRedzoneBytes;
#ifdef __SANITIZE_ADDRESS__
    if (buffer) ASAN_POISON_MEMORY_REGION(buffer + bytes, memory_ + used_ - buffer - bytes);
#endif
    return reinterpret_cast<T*>(buffer);
  }

  int64_t used() const { return used_; }

#ifdef __SANITIZE_ADDRESS__
  ~Workspace() {
    if (memory_) ASAN_UNPOISON_MEMORY_REGION(memory_, used_);
  }
  static constexpr int64_t kRedzoneBytes = 4 * kCacheLine;
#else
  static constexpr int64_t kRedzoneBytes = 0;
#endif

 private:
  uint8_t* memory_;
  int64_t used_ = 0;
};

// Waking a thread takes about as long as 40,000 vector operations.
inline int64_t threadsFor(int64_t work, int64_t maxThreads) {
  constexpr int64_t kWorkOfThread = 40000;
  return max(1, min(maxThreads, work / kWorkOfThread));
}

template <typename T>
struct Tag {
  using Type = T;
};

// Where an op has several kernels, a selector calls `visit(Tag<Chosen>())` with the one for its parameters.
template <typename Chosen>
struct Only {
  static void select(const auto&, auto visit) { visit(Tag<Chosen>()); }
};

template <typename Params, typename Selector>
constexpr Kernel<Params> kernelOf() {
  return {[](const Params& params, int64_t maxThreads) {
            Schedule schedule{};
            Selector::select(params, [&](auto tag) {
              Workspace workspace;
              const typename decltype(tag)::Type kernel(params, maxThreads, workspace);
              schedule = {kernel.tasks(), min(kernel.tasks(), threadsFor(kernel.work(), maxThreads)),
                          workspace.used(), maxThreads};
            });
            return schedule;
          },
          [](const Params& params, const Schedule& schedule, void* memory, Range tasks) {
            Selector::select(params, [&](auto tag) {
              Workspace workspace(memory);
              typename decltype(tag)::Type kernel(params, schedule.maxThreads, workspace);
              kernel.run(tasks);
            });
          }};
}

}  // namespace
}  // namespace jitquant::runtime
