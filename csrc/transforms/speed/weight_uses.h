// A rewrite that derives a new weight from an old one must not leave the file holding both.
#pragma once

#include "layers/layer.h"

namespace jitquant {

bool isDynamicLinear(const Layer& layer);

class WeightUses {
 public:
  WeightUses(const Layers& layers, StaticValues& statics);

  // How many dynamic linear layers, in any method, read the weight of this one.
  int64_t of(const Layer& layer) const;

 private:
  StaticValues& statics_;
  std::unordered_map<size_t, int64_t> counts_;
};

}  // namespace jitquant
