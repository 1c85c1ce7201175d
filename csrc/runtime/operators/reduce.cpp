// Softmax, and sums, means and extremes over dimensions.
#include <algorithm>
#include <functional>

#include "runtime/operators/calls.h"
#include "runtime/operators/copy.h"

namespace jitquant::runtime {
namespace {

// The input as [outer][length][inner], where `length` spans the chosen dimensions. The result keeps the
// order of the input's dimensions in memory, so that a permuted tensor needs no copy.
struct AlongDims {
  AlongDims(Context& context, const Tensor& input, const std::vector<bool>& isChosen)
      : order(memoryOrderOf(input)) {
    const auto chosen = [&](int64_t dim) { return isChosen[dim] && input.sizes[dim] != 1; };
    const auto first = std::ranges::find_if(order, chosen);
    const auto last = std::find_if(order.rbegin(), std::make_reverse_iterator(first), chosen).base();
    std::stable_partition(first, last, std::not_fn(chosen));
    axis = {asContiguous(context, context.permute(input, order)).as<const float>(), nullptr, 1, 1, 1};
    int64_t* part = &axis.outer;
    for (const int64_t dim : order) {
      if (chosen(dim)) part = &axis.inner;
      *(chosen(dim) ? &axis.length : part) *= input.sizes[dim];
    }
  }

  Sizes order;
  AxisParams axis;
};

}  // namespace

Results calls::softmax(Context& context, Arguments& arguments) {
  const Tensor input = asFloats(context, arguments.tensor(), "the input");
  std::vector<bool> isChosen(input.rank() + 1);
  isChosen[wrapDim(arguments.integer(), input.rank())] = true;
  AlongDims along(context, input, isChosen);
  const Tensor result = context.allocate(input.sizes, denseStrides(input.sizes, along.order), DType::Float);
  along.axis.output = result.as<float>();
  if (result.numel() > 0) runKernel(context.kernels.softmax, {along.axis, arguments.flag()}, context.threads);
  return {result};
}

Results calls::reduce(Context& context, Arguments& arguments) {
  const Tensor input = asFloats(context, arguments.tensor(), "the input");
  const auto kind = arguments.choice<Reduction>("reduction");
  const SizesView dims = arguments.list();
  std::vector<bool> isChosen(input.rank() + 1, dims.empty());
  for (const int64_t given : dims) {
    const int64_t dim = wrapDim(given, input.rank());
    check(!isChosen[dim], "dimension ", dim, " appears twice among those to reduce");
    isChosen[dim] = true;
  }
  AlongDims along(context, input, isChosen);
  check(along.axis.length > 0 || kind == Reduction::Sum || kind == Reduction::Mean,
        "an empty dimension has no maximum or minimum");

  Sizes sizes = copyOf(input.sizes);
  for (int64_t dim = 0; dim < input.rank(); ++dim) sizes[dim] = isChosen[dim] ? 1 : sizes[dim];
  Sizes strides = denseStrides(sizes, along.order);
  for (int64_t dim = arguments.flag() ? -1 : input.rank() - 1; dim >= 0; --dim) {
    if (isChosen[dim]) sizes.erase(sizes.begin() + dim), strides.erase(strides.begin() + dim);
  }
  const Tensor result = context.allocate(sizes, strides, DType::Float);
  along.axis.output = result.as<float>();
  if (result.numel() > 0) runKernel(context.kernels.reduce, {along.axis, kind}, context.threads);
  return {result};
}

}  // namespace jitquant::runtime
