#include "runtime/operators/cache_buffer.h"

#include <atomic>
#include <cstring>

#include "runtime/operators/stacked.h"

namespace jitquant::runtime {
namespace {

// A buffer that is full is copied to one with this much more room. So each row is copied about five times in
// all, which is nothing beside being read at every step.
constexpr int64_t kMinSpareRows = 32, kRowsPerSpareRow = 4;

struct CacheHeader {
  // It depends on the address, so that a copy of the storage, which may be read-only, is no cache buffer.
  static uint64_t sealAt(const void* storage) {
    return reinterpret_cast<uintptr_t>(storage) ^ 0x6a71'9e37'79b9'4b56;
  }

  int64_t firstRowByte() const {
    return roundUp(sizeof(CacheHeader) + streams * sizeof(int64_t), kCacheLine);
  }
  int64_t floats() const { return productOf(std::array{streams, capacity, width}); }
  int64_t bytes() const { return firstRowByte() + productOf(std::array{floats(), bytesOf(DType::Float)}); }

  uint64_t seal;
  int64_t streams, capacity, width;
};

int64_t* claimedRowsIn(uint8_t* storage) {
  return reinterpret_cast<int64_t*>(storage + sizeof(CacheHeader));
}

// The sequence comes before the other dimensions of a stream. Returns the width of a row too.
std::pair<Sizes, int64_t> cacheStrides(SizesView sizes, int64_t dim, int64_t capacity) {
  Sizes roomy = copyOf(sizes), order;
  roomy[dim] = capacity;
  const int64_t outer = streamDimsOf(std::ssize(sizes), dim);
  for (int64_t i = 0; i < std::ssize(sizes); ++i) order.push_back(i);
  std::swap(order[outer], order[dim]);
  Sizes strides = denseStrides(roomy, order);
  const int64_t width = strides[dim];
  return {std::move(strides), width};
}

}  // namespace

// Keys that are stored transposed, as [width, sequence], still lie in memory row by row.
int64_t streamDimsOf(int64_t rank, int64_t dim) {
  return dim > 0 && dim == rank - 1 ? dim - 1 : dim;
}

Tensor allocateCache(Context& context, SizesView sizes, int64_t dim) {
  const int64_t capacity = sizes[dim] + std::max(kMinSpareRows, sizes[dim] / kRowsPerSpareRow);
  const auto [strides, width] = cacheStrides(sizes, dim, capacity);
  CacheHeader header{0, productOf(sizes.first(streamDimsOf(std::ssize(sizes), dim))), capacity, width};
  const Tensor whole = context.result(std::array{header.bytes() / bytesOf(DType::Float)});
  header.seal = CacheHeader::sealAt(whole.data);
  std::memcpy(whole.data, &header, sizeof(header));
  std::fill_n(claimedRowsIn(whole.as<uint8_t>()), header.streams, 0);
  return context.view(whole, whole.as<uint8_t>() + header.firstRowByte(), sizes, strides);
}

bool claimRows(Context& context, const Tensor& base, const Tensor& wanted, int64_t dim, int64_t first) {
  const std::span<uint8_t> storage = context.storageOf(base);
  CacheHeader header;
  if (base.dtype != DType::Float || wanted.numel() == 0 || storage.size() < sizeof(header)) return false;
  std::memcpy(&header, storage.data(), sizeof(header));
  if (header.seal != CacheHeader::sealAt(storage.data()) || header.bytes() != std::ssize(storage))
    return false;

  const auto [strides, width] = cacheStrides(wanted.sizes, dim, header.capacity);
  const int64_t outer = streamDimsOf(wanted.rank(), dim), streamFloats = header.capacity * header.width;
  const int64_t offset =
      wanted.as<float>() - reinterpret_cast<float*>(storage.data() + header.firstRowByte());
  if (width != header.width || wanted.strides[dim] != width || offset < 0 || offset % width != 0)
    return false;
  for (int64_t i = 0; i < wanted.rank(); ++i) {
    const bool fits = i < outer ? wanted.strides[i] % streamFloats == 0 : wanted.strides[i] == strides[i];
    if (!fits && wanted.sizes[i] > 1) return false;
  }
  const int64_t start = offset % streamFloats / width, end = start + wanted.sizes[dim];
  if (end > header.capacity) return false;

  // Rows that are claimed before a later stream fails are never used. A stream that the view shows twice, as
  // after `expand`, fails the second time.
  const SizesView streams = wanted.sizes.first(outer);
  return std::ranges::all_of(broadcastOffsets(streams, streams, wanted.strides), [&](int64_t own) {
    const int64_t stream = (offset + own) / streamFloats;
    int64_t expected = start + first;
    return stream < header.streams &&
           std::atomic_ref(claimedRowsIn(storage.data())[stream]).compare_exchange_strong(expected, end);
  });
}

}  // namespace jitquant::runtime
