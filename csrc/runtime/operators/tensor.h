// The runtime's own view of a tensor. A binding makes one from each tensor argument.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "runtime/check.h"
#include "runtime/kernels.h"

namespace jitquant::runtime {

enum class DType { Float, UInt8, Int8, Int16, Int32, Int64, Bool, Double, Half, BFloat16, Other };

using Sizes = std::vector<int64_t>;
using SizesView = std::span<const int64_t>;

// It owns nothing: its data, sizes and strides live until the op returns.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::Float;
  SizesView sizes = {}, strides = {};
  void* handle = nullptr;  // the binding's, unless it is a temporary

  int64_t rank() const { return std::ssize(sizes); }
  int64_t size(int64_t dim) const { return sizes[dim < 0 ? dim + rank() : dim]; }
  int64_t stride(int64_t dim) const { return strides[dim < 0 ? dim + rank() : dim]; }
  int64_t numel() const;
  bool isContiguous() const;
  bool hasSizes(SizesView others) const;

  template <typename T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

using OptionalTensor = std::optional<Tensor>;

int64_t bytesOf(DType dtype);
void checkDtype(const Tensor& tensor, DType dtype, const char* role);

// Prints as [2, 3].
struct Shown {
  SizesView sizes;
};
std::ostream& operator<<(std::ostream& stream, const Shown& shown);

inline Sizes copyOf(SizesView sizes) {
  return {sizes.begin(), sizes.end()};
}

int64_t productOf(SizesView sizes);
Sizes contiguousStrides(SizesView sizes);

// The dimensions from the largest stride to the smallest, and dense strides that keep such an order.
Sizes memoryOrderOf(const Tensor& tensor);
Sizes denseStrides(SizesView sizes, SizesView order);

// From [-rank, rank) to [0, rank). A scalar takes 0 and -1, as in torch.
int64_t wrapDim(int64_t dim, int64_t rank);

// Widens `sizes` so that `others` broadcast to them.
void broadcast(Sizes& sizes, SizesView others);

// The stride of dimension `dim` when the tensor is broadcast to `rank` dimensions.
int64_t broadcastStride(const Tensor& tensor, int64_t dim, int64_t rank);

// The data of a tensor that was packed for the kernels, and so must have this many contiguous elements.
const uint8_t* packedData(const Tensor& tensor, DType dtype, int64_t count, const char* role);
const float* packedFloats(const Tensor& tensor, int64_t count, const char* role);

// `tensor` is [2, channels]: the scales, then the zero points.
QParams qparamsOf(const OptionalTensor& tensor, int64_t channels);

}  // namespace jitquant::runtime
