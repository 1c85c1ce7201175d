// The sizes that a layer had in calibration, from which a backend estimates its time.
#pragma once

#include "backend/backend.h"
#include "quant/calibration.h"

namespace jitquant {

// Of a mean call.
Workload workloadOf(const Layer& layer, const Calibration& calibration, StaticValues& statics);

// The mean number of elements that the probe saw in a call; 0 if that is not known.
double elementsAt(int64_t probe, const Calibration& calibration);

}  // namespace jitquant
