// What is sure about the sizes and dtypes of a graph's tensors, whatever its inputs are, if it does not
// raise.
#pragma once

#include "analysis/aliasing.h"
#include "analysis/static_values.h"

namespace jitquant {

// A size: a number times some unknown sizes.
struct Extent {
  int64_t factor = 1;
  std::multiset<int> unknowns = {};

  std::optional<int64_t> number() const { return unknowns.empty() ? std::optional(factor) : std::nullopt; }
  Extent operator*(const Extent& other) const;
  auto operator<=>(const Extent&) const = default;
};

using Extents = std::vector<Extent>;

class Shapes {
 public:
  Shapes(Graph& graph, StaticValues& statics, const Aliasing& aliasing);

  bool isFloat32(Value* tensor);
  std::optional<Extents> extentsOf(Value* tensor);
  // Of an int, or of a tensor that the tracer made of one.
  std::optional<Extent> extentOf(Value* number);

  // A static dimension of `tensor`, counted from its end, so that the last is -1.
  std::optional<int64_t> fromEnd(Value* tensor, Value* dim);

  // For a value that takes the place of another.
  void copy(Value* from, Value* to);

 private:
  using Known = std::optional<Extents>;

  void markFloat32Inputs(Graph& graph);
  void visit(Node* node);
  bool givesFloat32(Node* node);
  std::optional<Extent> measure(Node* node);
  Extent sizeOf(Value* tensor, int64_t dim);
  Known infer(Node* node);
  Known inferLayer(Node* node);
  Known inferView(Node* node, Extents extents);
  Known inferResized(Node* node);
  Known inferConcatenated(Node* node);
  void inferParts(Node* unpack);
  Known broadcast(const Known& first, const Known& second);
  Extent unknown() { return {1, {unknowns_++}}; }

  StaticValues& statics_;
  const Aliasing& aliasing_;
  std::unordered_set<size_t> float32_;
  std::unordered_map<size_t, Extents> extents_;
  std::unordered_map<size_t, Extent> numbers_;
  std::map<std::pair<size_t, int64_t>, Extent> sizesWithoutRank_;
  int unknowns_ = 0;
};

}  // namespace jitquant
