// Weight decay can leave weights so small that they, or their products, are subnormal floats. A CPU takes up
// to a hundred times as long on those, so they become zeros. The floating-point mode is not touched: it is
// the caller's, each thread has its own, and a file cannot carry it.
#pragma once

#include "analysis/static_values.h"
#include "ir/builder.h"

namespace jitquant {

// Counts of elements, in the static tensors that the program computes with.
struct FlushedWeights {
  int64_t flushed = 0, total = 0;

  // A few stray values among millions cost no time that could be measured.
  bool slowTheModel() const { return flushed > total / 100'000; }
  std::string describe() const;
};

// Changes nothing unless a tensor has such values. One that may still be trained is flushed by an op in the
// graph, and any other is replaced by a constant.
FlushedWeights flushTinyWeights(Program& program, StaticValues& statics);

// The same for one static weight, which is returned as it is if it has no such values.
Value* flushIfTiny(Builder& builder, Value* weight, StaticValues& statics);

// For a tensor whose values are not known yet.
Value* insertFlush(Builder& builder, Value* tensor);

}  // namespace jitquant
