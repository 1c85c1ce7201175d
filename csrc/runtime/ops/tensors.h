// Tensors as the kernels need them, through torch's stable ABI.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <span>

#include "runtime/check.h"
#include "runtime/paths.h"

namespace jitquant::runtime {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Sizes = std::vector<int64_t>;
using SizesView = std::span<const int64_t>;

inline const Kernels& kernels() {
  return *activePath().kernels;
}
Threads torchThreads();

SizesView sizesOf(const Tensor& tensor);
SizesView stridesOf(const Tensor& tensor);
int64_t productOf(SizesView sizes);

// Prints as [2, 3].
struct Shown {
  SizesView sizes;
};
std::ostream& operator<<(std::ostream& stream, const Shown& shown);

void checkDtype(const Tensor& tensor, ScalarType dtype, const char* role);

template <typename T>
const T* dataOf(const Tensor& tensor) {
  return static_cast<const T*>(tensor.const_data_ptr());
}

template <typename T>
T* mutableDataOf(const Tensor& tensor) {
  return static_cast<T*>(tensor.mutable_data_ptr());
}

// The data of a tensor that was packed for the kernels, and so must have this many contiguous elements.
const void* packedData(const Tensor& tensor, ScalarType dtype, int64_t count, const char* role);
const float* packedFloats(const Tensor& tensor, int64_t count, const char* role);

// `grid` is [2, channels]: the scales, then the zero points.
ChannelGrid gridOf(const OptionalTensor& grid, int64_t channels);

// The tensor itself, or a contiguous copy.
Tensor dense(const Tensor& tensor, ScalarType dtype, const char* role);

Sizes contiguousStrides(SizesView sizes);
Tensor allocate(SizesView sizes, SizesView strides, ScalarType dtype);
Tensor allocate(SizesView sizes, ScalarType dtype = ScalarType::Float);

// Widens `sizes` so that `others` broadcast to them.
void broadcast(Sizes& sizes, SizesView others);

// For each element of `sizes`, where it lies in a tensor with these dimensions that is broadcast to them.
Sizes broadcastOffsets(SizesView sizes, SizesView own, SizesView strides);

template <typename Enum>
Enum enumOf(int64_t value, const char* role) {
  check(value >= 0 && value < static_cast<int64_t>(Enum::Count), "there is no ", role, " ", value);
  return static_cast<Enum>(value);
}

}  // namespace jitquant::runtime
