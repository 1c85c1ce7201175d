// Softmax and reductions along one axis.
#pragma once

#include "runtime/kernels/common/functions.h"
#include "runtime/kernels/common/quantize_rows.h"

namespace jitquant::runtime {
namespace {

// A task is one row if the axis is the innermost, and else one vector of the inner elements.
class AxisTasks {
 public:
  explicit AxisTasks(const AxisParams& axis) : axis_(axis), across_(ceilDiv(axis.inner, kLanes)) {}

  int64_t tasks() const { return axis_.outer * across_; }

 protected:
  int64_t vectors() const {
    return tasks() * (axis_.inner == 1 ? ceilDiv(axis_.length, kLanes) : axis_.length);
  }
  int64_t lanesOf(int64_t task) const { return min(kLanes, axis_.inner - task % across_ * kLanes); }
  int64_t offsetOf(int64_t task, int64_t length) const {
    return task / across_ * length * axis_.inner + task % across_ * kLanes;
  }

  // Calls `body(offset, lanes)` on the task's vectors.
  template <typename Body>
  void forEach(int64_t task, Body body) const {
    const int64_t first = offsetOf(task, axis_.length), inner = axis_.inner, lanes = lanesOf(task);
    if (inner == 1)
      return forVectors(axis_.length, [&](int64_t start, int64_t count) { body(first + start, count); });
    for (int64_t i = 0; i < axis_.length; ++i) body(first + i * inner, lanes);
  }

  // Combines `term(offset, lanes)` along the axis, in blocks so that a long sum keeps its precision.
  template <typename Term, typename Operation>
  Floats fold(int64_t task, float neutral, Term term, Operation combine) const {
    constexpr int64_t kBlock = 128;
    Floats total = splat(neutral), block = total;
    int64_t count = 0;
    forEach(task, [&](int64_t offset, int64_t lanes) {
      const Floats x = term(offset, lanes);
      block = combine(block, lanes == kLanes                             ? x
                             : laneNumbers() < static_cast<float>(lanes) ? x
                                                                         : splat(neutral));
      if (++count % kBlock == 0) total = combine(total, block), block = splat(neutral);
    });
    total = combine(total, block);
    return axis_.inner == 1 ? splat(reduce(total, combine)) : total;
  }

  template <typename Operation>
  Floats foldInput(int64_t task, float neutral, Operation combine) const {
    return fold(
        task, neutral, [input = axis_.input](int64_t at, int64_t lanes) { return load(input + at, lanes); },
        combine);
  }

  const AxisParams axis_;
  const int64_t across_;
};

class SoftmaxKernel : public AxisTasks {
 public:
  SoftmaxKernel(const SoftmaxParams& params, int64_t, Workspace&)
      : AxisTasks(params.axis), isLog_(params.isLog) {}

  int64_t work() const { return 24 * vectors(); }

  void run(Range tasks) const {
    const float* input = axis_.input;
    float* output = axis_.output;
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      const Floats largest = foldInput(task, -kInfinity, [](Floats a, Floats b) { return max(b, a); });
      const auto weigh = [=](int64_t at, int64_t lanes) {
        // Subnormal results are slow, so they become zeros.
        const Floats x = load(input + at, lanes) - largest,
                     weight = x < -80 ? Floats{} : exp(max(splat(-80), x));
        store(output + at, weight, lanes);
        return weight;
      };
      const Floats total = fold(task, 0, weigh, [](Floats a, Floats b) { return a + b; });
      if (isLog_) {
        forEach(task, [=, logarithm = log(total)](int64_t at, int64_t lanes) {
          store(output + at, load(input + at, lanes) - largest - logarithm, lanes);
        });
      } else {
        forEach(task, [=, inverse = 1 / total](int64_t at, int64_t lanes) {
          store(output + at, load(output + at, lanes) * inverse, lanes);
        });
      }
    }
  }

 private:
  const bool isLog_;
};

class ReduceKernel : public AxisTasks {
 public:
  ReduceKernel(const ReduceParams& params, int64_t, Workspace&)
      : AxisTasks(params.axis), kind_(params.kind) {}

  int64_t work() const { return 4 * vectors(); }

  void run(Range tasks) const {
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      Floats result =
          kind_ == Reduction::Max
              ? foldInput(task, -kInfinity, [](Floats a, Floats b) { return a != a ? a : max(a, b); })
          : kind_ == Reduction::Min
              ? foldInput(task, kInfinity, [](Floats a, Floats b) { return a != a ? a : min(a, b); })
              : foldInput(task, 0, [](Floats a, Floats b) { return a + b; });
      if (kind_ == Reduction::Mean) result /= static_cast<float>(axis_.length);
      store(axis_.output + offsetOf(task, 1), result, lanesOf(task));
    }
  }

 private:
  const Reduction kind_;
};

}  // namespace
}  // namespace jitquant::runtime
