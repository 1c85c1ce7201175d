// What one op does to sizes and dtypes, given what is proved of its operands.
#pragma once

#include "ops/shapes.h"

namespace jitquant {

// Of the node's first result. Empty if its rank is not proved.
std::optional<Extents> inferExtents(Node* node, Shapes& shapes);
// Of one part of a split, chunk or unbind, which has `count` parts if that is known.
std::optional<Extents> inferPart(Node* split, int64_t index, std::optional<int64_t> count, Shapes& shapes);

std::optional<at::ScalarType> inferDtype(Node* node, Shapes& shapes);

// The result has the sizes of the first operand.
bool keepsSizes(Node* node);
// The result has the sizes of its tensor operands, broadcast.
bool broadcasts(Node* node);
// The result has the dtype of the first operand, whichever that is.
bool keepsDtype(Node* node);
// It raises unless its input is float32, and so is its result.
bool isFloat32Layer(Node* node, StaticValues& statics);

// An argument that is the same at every call. `value` may be null.
std::optional<int64_t> wholeNumber(Value* value, Shapes& shapes);
std::optional<std::vector<int64_t>> wholeNumbers(Value* value, Shapes& shapes);

// The elements of a list that is spelled out for its reader alone.
std::optional<std::vector<Value*>> elementsOf(Value* list);

// Each is empty if it may vary.
struct SliceBounds {
  static constexpr int64_t kOpenEnd = std::numeric_limits<int64_t>::max();
  std::optional<int64_t> start, end, step;
};
SliceBounds boundsOfSlice(Node* slice, Shapes& shapes);

// The op's name without its namespace and an in-place twin's underscore. Empty unless it is aten's, and
// writes to nothing but its first operand.
std::string plainOpName(Node* node);

}  // namespace jitquant
