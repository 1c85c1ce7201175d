#include "runtime/operators/copy.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "runtime/operators/pointwise.h"

namespace jitquant::runtime {
namespace {

struct Float16 {
  uint16_t bits;

  explicit operator float() const {
    const uint32_t magnitude = (bits & 0x7fffU) << 13;
    // The factor moves the exponent from the bias of float16 to that of float32.
    const float value = magnitude >= 0x0f800000U ? std::bit_cast<float>(magnitude | 0x7f800000U)
                                                 : std::bit_cast<float>(magnitude) * 0x1p112F;
    return bits & 0x8000 ? -value : value;
  }
};

struct BFloat16 {
  uint16_t bits;

  explicit operator float() const { return std::bit_cast<float>(static_cast<uint32_t>(bits) << 16); }
};

struct CopyDim {
  int64_t size, from, to;
};

template <typename From, typename To>
void copyDims(const From* from, To* to, std::span<const CopyDim> dims) {
  const CopyDim dim = dims.front();
  if (dims.size() > 2) {
    for (int64_t i = 0; i < dim.size; ++i) copyDims(from + i * dim.from, to + i * dim.to, dims.subspan(1));
    return;
  }
  const CopyDim inner = dims.back();
  const auto copyRows = [=](int64_t size, int64_t fromStep, int64_t toStep) {
    for (int64_t i = 0; i < dim.size; ++i) {
      const From* __restrict source = from + i * dim.from;
      To* __restrict target = to + i * dim.to;
      for (int64_t j = 0; j < size; ++j) target[j * toStep] = static_cast<To>(source[j * fromStep]);
    }
  };
  // Constant arguments let the compiler copy whole vectors. The short rows are those of pixel shuffles.
  if (inner.from != 1 || inner.to != 1) return copyRows(inner.size, inner.from, inner.to);
  inner.size == 2 ? copyRows(2, 1, 1) : inner.size == 4 ? copyRows(4, 1, 1) : copyRows(inner.size, 1, 1);
}

}  // namespace

void copyElements(const Tensor& from, const Tensor& to) {
  if (to.numel() == 0) return;
  std::vector<CopyDim> dims;
  for (const int64_t i : memoryOrderOf(to)) {
    const CopyDim dim{to.sizes[i], broadcastStride(from, i, to.rank()), to.strides[i]};
    if (dim.size == 1) continue;
    if (!dims.empty() && dims.back().from == dim.size * dim.from && dims.back().to == dim.size * dim.to) {
      dims.back() = {dims.back().size * dim.size, dim.from, dim.to};
    } else {
      dims.push_back(dim);
    }
  }
  while (dims.size() < 2) dims.insert(dims.begin(), {1, 0, 0});
  const auto copy = [&]<typename T>(const T* source) {
    to.dtype == DType::Float ? copyDims(source, to.as<float>(), dims) : copyDims(source, to.as<T>(), dims);
  };
  switch (from.dtype) {
    using enum DType;
      // clang-format off
    case Float: return copy(from.as<const float>());
    case UInt8: case Bool: return copy(from.as<const uint8_t>());
    case Int8: return copy(from.as<const int8_t>());
    case Int16: return copy(from.as<const int16_t>());
    case Int32: return copy(from.as<const int32_t>());
    case Int64: return copy(from.as<const int64_t>());
    case Double: return copy(from.as<const double>());
    case Half: return copy(from.as<const Float16>());
    case BFloat16: return copy(from.as<const runtime::BFloat16>());
    case Other: return checkDtype(from, Float, "an operand");
      // clang-format on
  }
}

Tensor asFloats(Context& context, const Tensor& tensor, const char* role, Accepts accepts) {
  if (tensor.dtype == DType::Float) return tensor;
  const bool isPromoted =
      tensor.dtype != DType::Other && (tensor.dtype != DType::Double || tensor.rank() == 0);
  if (tensor.dtype != DType::Half && tensor.dtype != DType::BFloat16 &&
      !(accepts == Accepts::Promoted && isPromoted))
    checkDtype(tensor, DType::Float, role);
  // A broadcast dimension stays one, so that an expanded mask costs no more than its elements.
  Sizes distinct = copyOf(tensor.sizes);
  for (int64_t dim = 0; dim < tensor.rank(); ++dim) {
    if (tensor.strides[dim] == 0) distinct[dim] = std::min<int64_t>(distinct[dim], 1);
  }
  const Tensor copy =
      context.temporary(distinct, denseStrides(distinct, memoryOrderOf(tensor)), DType::Float);
  copyElements(tensor, copy);
  Sizes strides;
  for (int64_t dim = 0; dim < tensor.rank(); ++dim)
    strides.push_back(broadcastStride(copy, dim, copy.rank()));
  return context.reinterpret(copy, copyOf(tensor.sizes), std::move(strides));
}

Tensor asContiguous(Context& context, const Tensor& tensor) {
  if (tensor.isContiguous()) return tensor;
  const Tensor copy = context.temporary(copyOf(tensor.sizes), tensor.dtype);
  if (tensor.dtype == DType::Float) {
    Pointwise::identity().prepare(context, {&tensor, 1}, copy).run(context.threads);
  } else {
    copyElements(tensor, copy);
  }
  return copy;
}

}  // namespace jitquant::runtime
