// How a key or value operand of attention is made from an earlier tensor, by ops that only rearrange or
// repeat its elements. The dimensions are followed through the ops, so the spelling does not matter.
#pragma once

#include "backend/native/graph/graph.h"

namespace jitquant::native {

// The operand is `source` after these steps, in this order.
struct KeyView {
  bool isArrangedLike(const KeyView& other) const {
    return std::tie(headWidth, order, mergesHeads) ==
           std::tie(other.headWidth, other.order, other.mergesHeads);
  }

  Value* source;
  int64_t headWidth = 0;            // unless 0, the last dimension is split into heads of this width
  std::vector<int64_t> order = {};  // a permutation, in which -1 is a new dimension of size 1; empty for none
  bool mergesHeads = false;         // the first two dimensions become one; only without the steps above
  int64_t repeats = 1;              // of each head; if negative, of all heads in turn
  int64_t sequenceDim = -1;         // of `source`, unless its size is 1
};

// The operand, and then each tensor that the one before is such an op of.
std::vector<Value*> viewChainOf(Value* operand, NativeGraph& graph);

// Of the first tensor of the chain, from its last.
std::optional<KeyView> keyViewOf(std::span<Value* const> chain, NativeGraph& graph);

}  // namespace jitquant::native
