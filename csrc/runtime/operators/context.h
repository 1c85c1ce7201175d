// One call of an op: what the binding supplies, and the temporaries that live until the op returns.
#pragma once

#include <array>
#include <forward_list>

#include "runtime/operators/launch.h"
#include "runtime/operators/tensor.h"

namespace jitquant::runtime {

class Context : public Cpu {
 public:
  explicit Context(const Cpu& cpu) : Cpu(cpu) {}
  virtual ~Context() = default;

  // Only tensors from these two can be returned. `data` lies in the storage of `base`.
  virtual Tensor allocate(SizesView sizes, SizesView strides, DType dtype) = 0;
  virtual Tensor view(const Tensor& base, void* data, SizesView sizes, SizesView strides) = 0;
  // The whole storage of an argument or a result.
  virtual std::span<uint8_t> storageOf(const Tensor& tensor) = 0;

  Tensor result(SizesView sizes, DType dtype = DType::Float) {
    return allocate(sizes, contiguousStrides(sizes), dtype);
  }

  // `strides` must be dense.
  Tensor temporary(Sizes sizes, Sizes strides, DType dtype) {
    void* data = buffer<uint8_t>(productOf(std::array{productOf(sizes), bytesOf(dtype)}));
    return {data, dtype, keep(std::move(sizes)), keep(std::move(strides))};
  }
  Tensor temporary(const Sizes& sizes, DType dtype = DType::Float) {
    return temporary(sizes, contiguousStrides(sizes), dtype);
  }

  // The same elements under other sizes and strides, `offset` elements on. It cannot be returned.
  Tensor reinterpret(const Tensor& tensor, Sizes sizes, Sizes strides, int64_t offset = 0) {
    return {tensor.as<uint8_t>() + offset * bytesOf(tensor.dtype), tensor.dtype, keep(std::move(sizes)),
            keep(std::move(strides))};
  }

  Tensor permute(const Tensor& tensor, SizesView order) {
    Sizes sizes, strides;
    for (const int64_t dim : order)
      sizes.push_back(tensor.sizes[dim]), strides.push_back(tensor.strides[dim]);
    return reinterpret(tensor, std::move(sizes), std::move(strides));
  }

  template <typename T>
  T* buffer(int64_t count) {
    return static_cast<T*>(buffers_.emplace_front(count * sizeof(T)).get());
  }

  SizesView keep(Sizes sizes) { return sizes_.emplace_front(std::move(sizes)); }
  std::span<const Dim> keep(std::vector<Dim> dims) { return dims_.emplace_front(std::move(dims)); }

 private:
  std::forward_list<Buffer> buffers_;
  std::forward_list<Sizes> sizes_;
  std::forward_list<std::vector<Dim>> dims_;
};

}  // namespace jitquant::runtime
