// The second half of the op table: what holds for an op by its name, whether or not it can run in int8.
#pragma once

#include "analysis/aliasing.h"

namespace jitquant {

enum class Trait {
  Activation,      // a function of each element, with an in-place twin
  Pointwise,       // arithmetic or a function of each element, with which models spell out an activation
  MagnifiesError,  // a rounded mask or epsilon changes its answer outright
  PassesError,     // its output is about as far off as its input
  Divides,         // its second input is a divisor
  ReadsStrides,    // its result depends on how the input lies in memory
  MayBeView,       // it shares the input's memory or copies it, depending on the strides
  NeedsStrides,    // it is a view, and fails if the strides do not allow that
  PassesStrides,   // the layout of its result follows the input's
  ForgetsStrides,  // the layout of its result does not depend on the input's
  RearrangesDims,  // it can give a dimension of size one any stride
  KeepsRank,       // its result has as many dimensions as its first input
  Reshapes,        // it keeps its input's values in their order
  Selects,         // the number or the order of its results depends on the values that it reads
  KeepsScores,     // given scores for classes, it gives scores
  ReadsList,       // it reads a list of tensors, and keeps no hold on it
};

bool hasTrait(const Node* node, Trait trait);

// Whether the code reads strides, or writes through what may or may not be a view.
bool codeSeesLayout(Graph& graph, const Aliasing& aliasing);

}  // namespace jitquant
