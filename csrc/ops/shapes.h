// What is sure about the sizes and dtypes of a graph's tensors, whatever its inputs are, if it does not
// raise. Nothing is taken from calibration. shape_rules.cpp says what each op does to them.
#pragma once

#include "analysis/aliasing.h"
#include "analysis/static_values.h"

namespace jitquant {

// No tensor has more dimensions.
constexpr int64_t kMaxRank = 64;

// A size: a number times some unknown sizes.
struct Extent {
  int64_t factor = 1;
  std::multiset<int> unknowns = {};

  std::optional<int64_t> number() const { return unknowns.empty() ? std::optional(factor) : std::nullopt; }
  Extent operator*(const Extent& other) const;
  std::optional<Extent> dividedBy(const Extent& part) const;  // if it is sure to leave no remainder
  auto operator<=>(const Extent&) const = default;
};

using Extents = std::vector<Extent>;

Extent productOf(const Extents& extents);

class Shapes {
 public:
  Shapes(Graph& graph, StaticValues& statics, const Aliasing& aliasing);

  std::optional<at::ScalarType> dtypeOf(Value* tensor);
  bool isFloat32(Value* tensor) { return dtypeOf(tensor) == at::kFloat; }

  // Empty if the rank is not proved. A number has no dimensions.
  std::optional<Extents> extentsOf(Value* tensor);
  std::optional<int64_t> rankOf(Value* tensor);
  // One size, which may be known although the rank is not.
  Extent sizeOf(Value* tensor, int64_t dim);
  // For an op that raises unless the tensor has this rank.
  Extents extentsAtRank(Value* tensor, int64_t rank);
  // Of an int that cannot be negative, or of a tensor that the tracer made of one.
  std::optional<Extent> extentOf(Value* number);

  // A static dimension of `tensor`, counted from its end, so that the last is -1.
  std::optional<int64_t> fromEnd(Value* tensor, Value* dim);

  // For a value that takes the place of another.
  void copy(Value* from, Value* to);

  // A size that equals no other.
  Extent unknown() { return {1, {unknowns_++}}; }
  // The size that the function called `name` gives for these sizes. It equals itself, and no other.
  Extent functionOf(const std::string& name, const Extents& arguments);

  StaticValues& statics;
  const Aliasing& aliasing;

 private:
  void markFloat32Inputs(Graph& graph);
  void visit(Node* node);
  void visitBranch(Node* branch);
  void visitRankCheck(Node* branch);
  void visitPart(Value* part, Node* split, int64_t index, std::optional<int64_t> count);
  std::optional<Extent> measure(Node* node);
  std::optional<Extent> measureArithmetic(Node* node);
  Value* sameSizedInput(Value* tensor);

  // By Value::unique().
  std::unordered_map<size_t, at::ScalarType> dtypes_;
  std::unordered_map<size_t, Extents> extents_;
  std::unordered_map<size_t, Extent> numbers_;
  std::map<std::pair<size_t, int64_t>, Extent> sizesWithoutRank_;
  std::map<std::pair<std::string, Extents>, Extent> functions_;
  int unknowns_ = 0;
};

}  // namespace jitquant
