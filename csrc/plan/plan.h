// Decides the precision of every layer. No graph is changed in meaning.
#pragma once

#include "observe/calibration.h"
#include "plan/settings.h"

namespace jitquant {

// Without a calibration, the plan assumes that every layer will be reached with finite float32 values.
void plan(Program& program, Layers& layers, const Settings& settings, const Choices& choices,
          Calibration* calibration, StaticValues& statics);

}  // namespace jitquant
