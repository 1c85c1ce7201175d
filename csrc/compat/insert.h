// InsertQuantDeQuant: turns the observer calls of a torch-prepared module into Q/DQ nodes.
//
//   y = self._observer_0(x)      becomes      y = dequantize(quantize(x, self.x_scale_0, ...))
#pragma once

#include <jitquant/jitquant.h>

#include "compat/replacements.h"

namespace jitquant {

// Changes `module`, and returns the method. All that can be refused is checked before the first change.
Method replaceObservers(Module& module, const std::string& method, QuantType type,
                        IfUncalibrated uncalibrated, Warnings& warnings);

}  // namespace jitquant
