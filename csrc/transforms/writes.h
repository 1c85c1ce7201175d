// Makes as many writes private as can be, by pointing later readers at the writing node's output.
//
//   y.add_(z); f(y)      becomes      y2 = y.add_(z); f(y2)
#pragma once

#include "analysis/aliasing.h"

namespace jitquant {

void privatizeWrites(Graph& graph, Aliasing::QuantPairs pairs = Aliasing::QuantPairs::Opaque);

}  // namespace jitquant
