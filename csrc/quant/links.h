// What a layer's precision costs its neighbours. A tensor stays in int8 only between static layers, so one
// that steps down adds conversions on both sides, and takes the pools and sums after it into float.
#pragma once

#include "quant/ladders.h"

namespace jitquant {

// One tensor. Its writer and its readers are positions among the ladders.
struct Link {
  std::optional<size_t> writer;
  std::vector<size_t> readers;
  // By whether the writer is static, and then by whether none, some or all of the readers are.
  std::array<std::array<double, 3>, 2> times = {};
};

std::vector<Link> linksOf(const Layers& layers, const std::vector<Ladder>& ladders, const Backend& backend,
                          const Calibration& calibration, StaticValues& statics);

}  // namespace jitquant
