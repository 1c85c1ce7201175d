// Decides the precision of every layer. With our own statistics, it also rewrites the float graph so that
// rounding does less harm, which changes no result by more than float rounding.
#pragma once

#include "backend/backend.h"
#include "quant/calibration.h"
#include "quant/settings.h"

namespace jitquant {

// Without a calibration, the plan assumes that every layer will be reached with finite float32 values.
void plan(Program& program, Layers& layers, const Settings& settings, const Choices& choices,
          const Backend& backend, Calibration* calibration, StaticValues& statics);

}  // namespace jitquant
