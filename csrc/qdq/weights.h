// The Q/DQ form of a planned layer's weights.
#pragma once

#include "qdq/sources.h"

namespace jitquant {

struct WeightNeeds {
  bool sevenBits = false;       // the kernel's 16-bit sums would saturate with 8
  Value* inputScale = nullptr;  // if the bias must fit an int32 in units of input scale times weight scale
  bool ownsWeight = false;      // a shared weight is packed once only if its bias is shared too
};

void roundWeights(const Layer& layer, const Scheme& scheme, const WeightNeeds& needs, QParamSource& source,
                  StaticValues& statics);

// Whether a table's quantize node uses just each row's minimum and maximum, as the rowwise kernels do.
bool usesRowExtremes(const Node* quantize);

}  // namespace jitquant
