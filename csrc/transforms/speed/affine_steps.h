// Reads one op as an affine map of channels, `x * scale + shift`, however it is spelled.
#pragma once

#include "ops/shapes.h"

namespace jitquant {

// Each has one double for each channel, or one for all.
struct AffineMap {
  at::Tensor scale = at::ones({1}, at::kDouble), shift = at::zeros({1}, at::kDouble);

  AffineMap then(const AffineMap& next) const {
    return {scale * next.scale, shift * next.scale + next.shift};
  }
  bool isUniform() const { return scale.numel() == 1 && shift.numel() == 1; }
  bool shifts() const { return shift.any().item<bool>(); }
  bool operator==(const AffineMap& other) const {
    return scale.equal(other.scale) && shift.equal(other.shift);
  }
};

struct AffineStep {
  Node* node;
  Value* input;
  AffineMap map = {};
  // The dimension of the channels, counted from the end. Empty if the map is uniform, and for a batch norm,
  // whose channels are dimension 1.
  std::optional<int64_t> dim = {};
  int64_t minRank = 0;  // broadcasting would give an input of lower rank more dimensions

  bool isBatchNorm() const { return is(node, "aten::batch_norm"); }
};

// A sum, difference, product or quotient of one tensor and constants, a negation, or a batch norm. On a
// float32 input its result is float32.
std::optional<AffineStep> affineStepAt(Node* node, StaticValues& statics);

// Where the dimension `dim` of the node's input, counted from the end, is in its result. The node must be one
// that `onlyMovesElements`.
std::optional<int64_t> dimAfterMove(Node* node, int64_t dim, Shapes& shapes);
bool onlyMovesElements(Node* node, StaticValues& statics);

}  // namespace jitquant
