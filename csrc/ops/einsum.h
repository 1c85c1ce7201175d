// An einsum of two tensors, read as a batched matrix product.
#pragma once

#include "ops/shapes.h"

namespace jitquant {

// One letter for each dimension, after any number of leading ones if it has an ellipsis.
struct Subscripts {
  std::string labels;
  bool hasEllipsis = false;

  bool has(char label) const { return labels.find(label) != labels.npos; }
  int64_t fromEnd(char label) const { return static_cast<int64_t>(labels.find(label)) - std::ssize(labels); }
};

// result[batch, m, n] = sum over k of left[batch, m, k] * right[batch, k, n]
struct Contraction {
  Value *left, *right;
  Subscripts ofLeft, ofRight, ofResult;
  std::string batch = {}, m = {}, n = {}, k = {};

  void swapOperands() {
    std::swap(left, right);
    std::swap(ofLeft, ofRight);
    std::swap(m, n);
  }
};

// Empty unless it sums over something, and over nothing that only one operand has.
std::optional<Contraction> parseEinsum(Node* einsum, StaticValues& statics);

Extent sizeAtLabel(Value* tensor, const Subscripts& subscripts, char label, Shapes& shapes);

}  // namespace jitquant
