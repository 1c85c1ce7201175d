// The precision of one layer, so far as it follows from the layer itself and the user's wishes.
#pragma once

#include "backend/backend.h"
#include "quant/settings.h"

namespace jitquant {

// `choice` may be null.
void choosePrecision(Layer& layer, const Settings& settings, const Choice* choice, const Backend& backend,
                     StaticValues& statics);

}  // namespace jitquant
