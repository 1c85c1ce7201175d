// An operator is a struct of checked parameters. It gives its output's shape, and prepares a Launch:
//
//   const Linear linear{weights};
//   const ImageShape shape = linear.outputShape(input.shape);      // the caller allocates the output
//   const Launch launch = linear.prepare(input, epilogue, cpu);
//   launch.run(cpu.threads);                                       // or, with launch.workspaceBytes():
//   launch.run(workspace, {begin, end});                           // any range of launch.tasks()
#pragma once

#include "runtime/kernels.h"
#include "runtime/operators/buffer.h"

namespace jitquant::runtime {

// `run` calls `body` on ranges that together make [0, tasks), and returns when all are done.
struct ThreadPool {
  using Body = void (*)(int64_t begin, int64_t end, void* context);

  int64_t count = 1;
  void (*run)(int64_t tasks, Body body, void* context) = nullptr;
};

struct Cpu {
  const Kernels& kernels;
  ThreadPool threads = {};
};

template <typename Params>
class Launch {
 public:
  Launch(const Kernel<Params>& kernel, const Params& params, int64_t maxThreads)
      : kernel_(kernel), params_(params), schedule_(kernel.schedule(params_, maxThreads)) {}

  int64_t tasks() const { return schedule_.tasks; }
  int64_t workspaceBytes() const { return schedule_.workspaceBytes; }

  void run(void* workspace, Range tasks) const { kernel_.run(params_, schedule_, workspace, tasks); }

  // All tasks, in equal shares for as many threads as are worth waking.
  void run(const ThreadPool& threads) const {
    const ThreadPool::Body runShares = [](int64_t begin, int64_t end, void* context) {
      const auto& launch = *static_cast<const Launch*>(context);
      const int64_t tasks = launch.tasks(), shares = launch.schedule_.threads;
      launch.run(Buffer(launch.workspaceBytes()).get(), {tasks * begin / shares, tasks * end / shares});
    };
    if (schedule_.threads == 1) runShares(0, 1, const_cast<Launch*>(this));
    if (schedule_.threads > 1) threads.run(schedule_.threads, runShares, const_cast<Launch*>(this));
  }

 private:
  const Kernel<Params>& kernel_;
  const Params params_;
  const Schedule schedule_;
};

template <typename Params>
void runKernel(const Kernel<Params>& kernel, const Params& params, const ThreadPool& threads) {
  Launch(kernel, params, threads.count).run(threads);
}

}  // namespace jitquant::runtime
