// Each op costs the interpreter a microsecond or two, and traced code has many that do nothing, repeat
// others, or compute a size as a tensor.
#pragma once

#include "layers/layer.h"
#include "ops/shapes.h"

namespace jitquant {

// All of the rewrites below, of views.h and of selections.h, on each method that has a quantized layer. A
// float layer that they make needless is left without a node.
void simplifyFloatOps(Program& program, Layers& layers, StaticValues& statics);

// The rewrites only point readers at other values. They leave a node alone if `isKept` says so.
using NodeFilter = std::function<bool(Node*)>;

// int(NumToTensor(n) // tensor(7))      becomes      n // 7
void computeSizesAsInts(Graph& graph, StaticValues& statics, const NodeFilter& isKept);

// Adding 0 and multiplying by 1.
void skipNeutralOps(Graph& graph, StaticValues& statics, const NodeFilter& isKept);

// Sizes, indices and masks that several layers compute alike are computed once.
void shareIndexComputations(Graph& graph, StaticValues& statics, const NodeFilter& isKept);

}  // namespace jitquant
