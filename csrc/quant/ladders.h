// What the accuracy search can trade: for each quantized layer, the precisions that it can step down to.
#pragma once

#include "backend/backend.h"
#include "quant/calibration.h"

namespace jitquant {

struct Rung {
  Precision precision;
  double time = 0;  // of one call, as the backend rates it
  double bytes = 0;
};

struct Ladder {
  size_t index;  // of its layer in the plan
  std::string layer;
  std::string op;
  size_t weight;            // equal for layers that share their weights, and so must step down together
  std::vector<Rung> rungs;  // from the planned precision to float
};

// Only the layers that are named in `stepping` get rungs between those two.
std::vector<Ladder> laddersOf(const Layers& layers, const std::set<std::string>& stepping,
                              const Settings& settings, const Backend& backend,
                              const Calibration& calibration, StaticValues& statics);

}  // namespace jitquant
