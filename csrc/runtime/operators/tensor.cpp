#include "runtime/operators/tensor.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace jitquant::runtime {
namespace {

struct DTypeFacts {
  const char* name;  // torch's
  int64_t bytes;
};

DTypeFacts factsOf(DType dtype) {
  constexpr std::array<DTypeFacts, 11> kFacts{{{"Float", 4},
                                               {"Byte", 1},
                                               {"Char", 1},
                                               {"Short", 2},
                                               {"Int", 4},
                                               {"Long", 8},
                                               {"Bool", 1},
                                               {"Double", 8},
                                               {"Half", 2},
                                               {"BFloat16", 2},
                                               {"another", 0}}};
  return kFacts[static_cast<size_t>(dtype)];
}

}  // namespace

int64_t Tensor::numel() const {
  return productOf(sizes);
}

bool Tensor::isContiguous() const {
  for (int64_t dim = rank() - 1, expected = 1; dim >= 0; expected *= sizes[dim--]) {
    if (sizes[dim] != 1 && strides[dim] != expected) return numel() == 0;
  }
  return true;
}

bool Tensor::hasSizes(SizesView others) const {
  return std::ranges::equal(sizes, others);
}

int64_t bytesOf(DType dtype) {
  return factsOf(dtype).bytes;
}

void checkDtype(const Tensor& tensor, DType dtype, const char* role) {
  if (tensor.dtype != dtype)
    refuse("expected ", role, " to have dtype ", factsOf(dtype).name, ", but it has ",
           factsOf(tensor.dtype).name);
}

std::ostream& operator<<(std::ostream& stream, const Shown& shown) {
  stream << '[';
  for (size_t i = 0; i < shown.sizes.size(); ++i) stream << (i ? ", " : "") << shown.sizes[i];
  return stream << ']';
}

int64_t productOf(SizesView sizes) {
  int64_t product = 1;
  for (const int64_t size : sizes)
    check(!__builtin_mul_overflow(product, size, &product), "sizes of ", Shown{sizes}, " are too large");
  return product;
}

Sizes contiguousStrides(SizesView sizes) {
  productOf(sizes);
  Sizes strides(sizes.size(), 1);
  for (size_t i = sizes.size(); i-- > 1;) strides[i - 1] = strides[i] * std::max<int64_t>(sizes[i], 1);
  return strides;
}

// A dimension of one element, or a broadcast one, has no stride that counts, and stays where it is.
Sizes memoryOrderOf(const Tensor& tensor) {
  Sizes order(tensor.rank());
  std::iota(order.begin(), order.end(), 0);
  const auto counts = [&](int64_t dim) { return tensor.sizes[dim] > 1 && tensor.strides[dim] > 0; };
  for (size_t i = 0; i < order.size(); ++i) {
    for (size_t j = i + 1; counts(order[i]) && j < order.size(); ++j) {
      if (counts(order[j]) && tensor.strides[order[j]] > tensor.strides[order[i]])
        std::swap(order[i], order[j]);
    }
  }
  return order;
}

Sizes denseStrides(SizesView sizes, SizesView order) {
  productOf(sizes);
  Sizes strides(sizes.size());
  for (int64_t i = std::ssize(order) - 1, stride = 1; i >= 0; --i) {
    strides[order[i]] = stride;
    stride *= std::max<int64_t>(sizes[order[i]], 1);
  }
  return strides;
}

int64_t wrapDim(int64_t dim, int64_t rank) {
  rank = std::max<int64_t>(rank, 1);
  check(dim >= -rank && dim < rank, "dimension ", dim, " is out of range for a tensor with ", rank,
        " dimensions");
  return dim < 0 ? dim + rank : dim;
}

void broadcast(Sizes& sizes, SizesView others) {
  if (sizes.size() < others.size()) sizes.insert(sizes.begin(), others.size() - sizes.size(), 1);
  for (size_t i = 0; i < others.size(); ++i) {
    int64_t& size = sizes[sizes.size() - others.size() + i];
    check(size == 1 || others[i] == 1 || size == others[i], "sizes of ", Shown{sizes}, " must match ",
          Shown{others});
    if (size == 1) size = others[i];
  }
}

int64_t broadcastStride(const Tensor& tensor, int64_t dim, int64_t rank) {
  const int64_t own = dim - (rank - tensor.rank());
  return own < 0 || tensor.sizes[own] == 1 ? 0 : tensor.strides[own];
}

const uint8_t* packedData(const Tensor& tensor, DType dtype, int64_t count, const char* role) {
  checkDtype(tensor, dtype, role);
  check(tensor.numel() == count && tensor.isContiguous(), "expected ", role, " to have ", count,
        " contiguous elements, but its sizes are ", Shown{tensor.sizes});
  return tensor.as<const uint8_t>();
}

const float* packedFloats(const Tensor& tensor, int64_t count, const char* role) {
  return reinterpret_cast<const float*>(packedData(tensor, DType::Float, count, role));
}

QParams qparamsOf(const OptionalTensor& tensor, int64_t channels) {
  if (!tensor) return {};
  check(channels > 0, "a tensor without channels has no grid");
  const float* data = packedFloats(*tensor, 2 * channels, "a grid");
  return {data, data + channels};
}

}  // namespace jitquant::runtime
