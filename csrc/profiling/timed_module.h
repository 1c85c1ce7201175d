// A copy of a module that reads the clock after each of its ops.
//
//   TimedModule timed(module, {"forward"});
//   timed.module().forward({x});
//   const Times times = timed.take();  // times.nanoseconds[i] is that of timed.ops()[i]
#pragma once

#include "layers/origins.h"

namespace jitquant {

struct TimedOp {
  std::string kind;
  Origin origin;
};

struct Times {
  std::vector<int64_t> nanoseconds, calls;  // of each op
  int64_t betweenOps = 0;                   // nanoseconds for sizes, containers and control flow
};

class TimedModule {
 public:
  // The methods are given by their full paths. The copy shares the weights, and has its own state.
  TimedModule(const Module& module, const std::vector<std::string>& methods);

  const Module& module() const { return module_; }
  const std::vector<TimedOp>& ops() const { return ops_; }

  // What was measured since the last call of this.
  Times take();

  // The dtype and sizes of the op's latest result, such as `float32[1, 64]`; empty if that is no tensor.
  std::string resultOf(size_t op) const;

 private:
  void insertTicks(Graph& graph, const std::vector<Origin>& origins);

  Module module_;
  std::vector<TimedOp> ops_;
  at::Tensor table_;  // a constant of the graphs, which their ticks write
};

}  // namespace jitquant
