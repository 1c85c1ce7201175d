// The Q/DQ form of a planned layer's weights.
#pragma once

#include "quant/qparam_sources.h"

namespace jitquant {

struct WeightNeeds {
  bool sevenBits = false;       // the kernel's 16-bit sums would saturate with 8
  Value* inputScale = nullptr;  // if the bias must fit an int32 in units of input scale times weight scale
  bool ownsWeight = false;      // a shared weight is packed once only if its bias is shared too
  bool oneScale = false;
};

std::vector<RoundedWeight> roundWeights(const Layer& layer, const Scheme& scheme, const WeightNeeds& needs,
                                        QParamSource& source, StaticValues& statics);

// Lowers `weight_only`. The float op stays. An executor that optimizes widens each weight once; any other
// does so at each call.
void widenStoredWeights(const PlacedOp& op, StaticValues& statics);

}  // namespace jitquant
