// What calibration has seen at the input of each layer.
#pragma once

#include "ir/program.h"

namespace jitquant {

// The least and the greatest value, by layer name, for the weighted layers that calibration has reached.
// `prepared` is from prepareTuned.
std::map<std::string, std::pair<double, double>> inputRanges(const Module& prepared);

}  // namespace jitquant
