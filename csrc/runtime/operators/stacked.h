// A tensor whose last `inner` dimensions are read as a whole, and whose others broadcast, as the heads of
// attention do.
#pragma once

#include <utility>

#include "runtime/operators/copy.h"

namespace jitquant::runtime {

// For each element of `sizes`, where it lies in a tensor with these dimensions that is broadcast to them.
inline Sizes broadcastOffsets(SizesView sizes, SizesView own, SizesView strides) {
  Sizes offsets(productOf(sizes));
  size_t filled = 1;
  for (size_t i = 1; i <= sizes.size() && !offsets.empty(); ++i) {
    const int64_t stride = i <= own.size() && own[own.size() - i] != 1 ? strides[own.size() - i] : 0;
    const size_t inner = std::exchange(filled, filled * sizes[sizes.size() - i]);
    for (size_t j = inner; j < filled; ++j) offsets[j] = offsets[j - inner] + stride;
  }
  return offsets;
}

struct Stacked {
  // Floats whose last dimension is contiguous.
  static Stacked ofRows(Context& context, const Tensor& given, int64_t inner, const char* role) {
    const Tensor floats = asFloats(context, given, role);
    check(given.rank() >= inner, "expected ", role, " to have at least ", inner, " dimensions");
    return {floats.stride(-1) == 1 ? floats : asContiguous(context, floats), inner};
  }

  SizesView outer() const { return tensor.sizes.first(std::max<int64_t>(0, tensor.rank() - inner)); }
  // `dim` counts from the end.
  int64_t size(int64_t dim) const { return -dim > tensor.rank() ? 1 : tensor.size(dim); }
  int64_t step(int64_t dim) const { return size(dim) == 1 ? 0 : tensor.stride(dim); }

  // Each head then stands for `repeats` neighbours. If that is negative, all heads come `-repeats` times in
  // turn.
  Sizes offsetsIn(SizesView whole, int64_t repeats = 1) const {
    if (repeats == 1) return broadcastOffsets(whole, outer(), tensor.strides);
    Sizes split = copyOf(whole), own = copyOf(outer()), strides = copyOf(tensor.strides.first(own.size()));
    const int64_t fromEnd = repeats < 0 ? 1 : 0;
    split.back() = whole.back() / std::abs(repeats);
    split.insert(split.end() - fromEnd, std::abs(repeats));
    own.insert(own.end() - fromEnd, 1);
    strides.insert(strides.end() - fromEnd, 0);
    return broadcastOffsets(split, own, strides);
  }

  Tensor tensor;
  int64_t inner;
};

}  // namespace jitquant::runtime
