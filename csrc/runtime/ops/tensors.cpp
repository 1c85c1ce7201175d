#include "runtime/ops/tensors.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace jitquant::runtime {
namespace {

// The C library gives large blocks back to the system. Faulting them in again, page by page, can take longer
// than the kernel that fills them.
void askForHugePages([[maybe_unused]] const Tensor& tensor, [[maybe_unused]] uintptr_t bytes) {
#ifdef __linux__
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < 2 * kHugePage) return;
  const auto start = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage;
  madvise(reinterpret_cast<void*>(first), (start + bytes - first) & -kHugePage, MADV_HUGEPAGE);
#endif
}

}  // namespace

Threads torchThreads() {
  return {torch::stable::get_num_threads(), [](int64_t tasks, Threads::Body body, void* context) {
            torch::stable::parallel_for(0, tasks, 1,
                                        [=](int64_t begin, int64_t end) { body(begin, end, context); });
          }};
}

SizesView sizesOf(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return {sizes.data(), sizes.size()};
}

SizesView stridesOf(const Tensor& tensor) {
  const auto strides = tensor.strides();
  return {strides.data(), strides.size()};
}

int64_t productOf(SizesView sizes) {
  int64_t product = 1;
  for (const int64_t size : sizes)
    check(!__builtin_mul_overflow(product, size, &product), "sizes of ", Shown{sizes}, " are too large");
  return product;
}

std::ostream& operator<<(std::ostream& stream, const Shown& shown) {
  stream << '[';
  for (size_t i = 0; i < shown.sizes.size(); ++i) stream << (i ? ", " : "") << shown.sizes[i];
  return stream << ']';
}

void checkDtype(const Tensor& tensor, ScalarType dtype, const char* role) {
  const ScalarType found = tensor.scalar_type();
  if (found != dtype)
    refuse("expected ", role, " to have dtype ", torch::headeronly::toString(dtype), ", but it has ",
           torch::headeronly::toString(found));
}

const void* packedData(const Tensor& tensor, ScalarType dtype, int64_t count, const char* role) {
  checkDtype(tensor, dtype, role);
  if (tensor.numel() != count || !tensor.is_contiguous())
    refuse("expected ", role, " to have ", count, " contiguous elements, but its sizes are ",
           Shown{sizesOf(tensor)});
  return tensor.const_data_ptr();
}

const float* packedFloats(const Tensor& tensor, int64_t count, const char* role) {
  return static_cast<const float*>(packedData(tensor, ScalarType::Float, count, role));
}

ChannelGrid gridOf(const OptionalTensor& grid, int64_t channels) {
  if (!grid) return {};
  check(channels > 0, "a tensor without channels has no grid");
  const float* data = packedFloats(*grid, 2 * channels, "a grid");
  return {data, data + channels};
}

Tensor dense(const Tensor& tensor, ScalarType dtype, const char* role) {
  checkDtype(tensor, dtype, role);
  return tensor.is_contiguous() ? tensor : torch::stable::contiguous(tensor);
}

Sizes contiguousStrides(SizesView sizes) {
  productOf(sizes);
  Sizes strides(sizes.size(), 1);
  for (size_t i = sizes.size(); i-- > 1;) strides[i - 1] = strides[i] * std::max<int64_t>(sizes[i], 1);
  return strides;
}

Tensor allocate(SizesView sizes, SizesView strides, ScalarType dtype) {
  const int32_t code = dtype == ScalarType::Float  ? aoti_torch_dtype_float32()
                       : dtype == ScalarType::Byte ? aoti_torch_dtype_uint8()
                                                   : aoti_torch_dtype_int8();
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(std::ssize(sizes), sizes.data(), strides.data(), code,
                               aoti_torch_device_type_cpu(), -1, &handle) != AOTI_TORCH_SUCCESS)
    refuse("not enough memory for a tensor with sizes ", Shown{sizes});
  Tensor tensor(handle);
  askForHugePages(tensor, productOf(sizes) * (dtype == ScalarType::Float ? sizeof(float) : 1));
  return tensor;
}

Tensor allocate(SizesView sizes, ScalarType dtype) {
  return allocate(sizes, contiguousStrides(sizes), dtype);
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

Sizes broadcastOffsets(SizesView sizes, SizesView own, SizesView strides) {
  Sizes offsets(productOf(sizes));
  size_t filled = 1;
  for (size_t i = 1; i <= sizes.size() && !offsets.empty(); ++i) {
    const int64_t stride = i <= own.size() && own[own.size() - i] != 1 ? strides[own.size() - i] : 0;
    const size_t inner = std::exchange(filled, filled * sizes[sizes.size() - i]);
    for (size_t j = inner; j < filled; ++j) offsets[j] = offsets[j - inner] + stride;
  }
  return offsets;
}

}  // namespace jitquant::runtime
