// A classifier reads one token of its last layer, and a decoder's prefill the last. The selection moves up
// past the row-wise ops before it, so that they compute only the rows that are read.
//
//   norm(linear(a) + b)[:, 0]      becomes      norm(linear(a[:, 0]) + b[:, 0])
//
// If it is not proved that a and b have the same rows, and a dimension after the selected one, each call
// checks that. Where the check fails, the selection comes last, as in the model.
#pragma once

#include "analysis/static_values.h"

namespace jitquant {

// No layer's node is replaced.
void hoistSelections(Graph& graph, StaticValues& statics);

}  // namespace jitquant
