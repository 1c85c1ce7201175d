// Gives each user its own Q/DQ nodes, so that each can fuse into a kernel by itself.
#pragma once

#include <jitquant/jitquant.h>

#include "analysis/aliasing.h"

namespace jitquant {

//   d = triple(x); f(d); g(d)      becomes      f(triple(x)); g(triple(x))
void replicateChooseQParams(Graph& graph, const Aliasing& aliasing);

//   quantize(a if c else b)      becomes      quantize(a) if c else quantize(b)
void replicateQuantize(Graph& graph, const Aliasing& aliasing);

//   d = dequantize(q); f(d); g(d)      becomes      f(dequantize(q)); g(dequantize(q))
void replicateDequantize(Graph& graph, const Aliasing& aliasing);

}  // namespace jitquant
