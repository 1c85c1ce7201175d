// torch.gather along the last dimension, as attention with relative positions uses it.
#include <atomic>

#include "runtime/operators/calls.h"
#include "runtime/operators/copy.h"
#include "runtime/operators/parallel.h"

namespace jitquant::runtime {
namespace {

// False if an index is out of range.
template <typename Index>
[[gnu::always_inline]] inline bool gatherRow(const float* from, int64_t step, uint64_t limit,
                                             const Index* indices, int64_t indexStep, uint64_t first,
                                             float* to, int64_t width) {
  for (int64_t i = 0; i < width; ++i) {
    const uint64_t column = static_cast<uint64_t>(indices[i * indexStep]) - first;
    if (column >= limit) return false;
    to[i] = from[column * step];
  }
  return true;
}

}  // namespace

Results calls::gather(Context& context, Arguments& arguments) {
  const Tensor input = asFloats(context, arguments.tensor(), "the input");
  Tensor index = arguments.tensor();
  const auto first = static_cast<uint64_t>(arguments.integer());
  if (index.dtype != DType::Int32) checkDtype(index, DType::Int64, "the index");
  const Tensor result = context.result(index.sizes);
  if (result.numel() == 0) return {result};
  bool fits = input.rank() == index.rank() && input.rank() > 0;
  for (int64_t dim = 0; fits && dim < input.rank() - 1; ++dim) fits = index.size(dim) <= input.size(dim);
  check(fits, "an index with sizes ", Shown{index.sizes}, " does not fit an input with sizes ",
        Shown{input.sizes});

  const int64_t width = index.size(-1), step = input.stride(-1), indexStep = index.stride(-1);
  const auto limit = static_cast<uint64_t>(input.size(-1));
  std::atomic<bool> isInRange = true;
  const auto gatherBy = [&](const auto* indices) {
    forEachRow(context.threads, result.numel() / width, width, [&](int64_t row) {
      const float* from = input.as<float>();
      const auto* own = indices;
      for (int64_t dim = index.rank() - 2, rest = row; dim >= 0; rest /= index.size(dim--)) {
        from += rest % index.size(dim) * input.stride(dim);
        own += rest % index.size(dim) * index.stride(dim);
      }
      float* to = result.as<float>() + row * width;
      // Constant steps halve the instructions of the usual case.
      if (!(step == 1 && indexStep == 1 ? gatherRow(from, 1, limit, own, 1, first, to, width)
                                        : gatherRow(from, step, limit, own, indexStep, first, to, width)))
        isInRange = false;
    });
  };
  index.dtype == DType::Int32 ? gatherBy(index.as<const int32_t>()) : gatherBy(index.as<const int64_t>());
  check(isInRange, "an index of gather is out of bounds");
  return {result};
}

}  // namespace jitquant::runtime
