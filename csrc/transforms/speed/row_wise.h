// Ops that compute each row of their result from the same row of their operands. A row is a vector along the
// last dimension, such as one token's.
#pragma once

#include "ops/shapes.h"

namespace jitquant {

// The uses through which the node reads rows, which it may broadcast. Its other operands, such as weights,
// are the same for every row. Empty if the node is not row-wise.
std::vector<Use> rowUses(Node* node, Shapes& shapes);

// Makes a row-wise node name its dimension as -1, so that it works at any rank.
void countDimFromEnd(Node* node);

}  // namespace jitquant
