// InsertQuantDeQuant: turns the observer calls of a torch-prepared module into Q/DQ nodes.
//
//   y = self._observer_0(x)      becomes      y = dequantize(quantize(x, self.x_scale_0, ...))
#pragma once

#include <jitquant/jitquant.h>

#include "qdq/propagate.h"

namespace jitquant {

// Changes `module`. All that can be refused is checked before the first change.
void insertQuantDequant(Module& module, const std::string& method, QuantType type, Target target, bool debug,
                        Warnings& warnings);

}  // namespace jitquant
