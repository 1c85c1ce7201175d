// The ops that extend a KV cache. Each gives the values of torch's `cat` or `stack`.
#include "runtime/operators/attention.h"
#include "runtime/operators/cache_buffer.h"
#include "runtime/operators/copy.h"

namespace jitquant::runtime {
namespace {

Sizes withDim(SizesView others, int64_t dim, int64_t value) {
  Sizes all = copyOf(others);
  all.insert(all.begin() + dim, value);
  return all;
}

Sizes withoutDim(SizesView all, int64_t dim) {
  Sizes others = copyOf(all);
  others.erase(others.begin() + dim);
  return others;
}

// cat([past, fresh], dim), before it is carried out.
struct Extension {
  Extension(Context& context, const OptionalTensor& given, const Tensor& added, int64_t givenDim)
      : fresh(asFloats(context, added, "the new part of a KV cache")),
        dim(wrapDim(givenDim, fresh.rank())),
        sizes(copyOf(fresh.sizes)) {
    check(fresh.rank() > 0, "a KV cache needs at least one dimension");
    // As for torch, an empty vector stands for an empty cache of any shape.
    if (!given || given->hasSizes(std::array<int64_t, 1>{0})) return;
    if (given->rank() == fresh.rank()) sizes[dim] = given->sizes[dim];
    check(given->hasSizes(sizes),
          "the sizes of a KV cache and of its new part must match except in dimension ", dim,
          ", but they are ", Shown{given->sizes}, " and ", Shown{fresh.sizes});
    past = asFloats(context, *given, "a KV cache", Accepts::Promoted);
    sizes[dim] += fresh.sizes[dim];
  }

  int64_t pastLength() const { return past ? past->sizes[dim] : 0; }

  void copyPast(Context& context, const Tensor& whole) const {
    if (past) copyElements(*past, context.reinterpret(whole, copyOf(past->sizes), copyOf(whole.strides)));
  }

  void copyFresh(Context& context, const Tensor& whole) const {
    if (fresh.numel() == 0) return;
    copyElements(fresh, context.reinterpret(whole, copyOf(fresh.sizes), copyOf(whole.strides),
                                            pastLength() * whole.strides[dim]));
  }

  OptionalTensor past;
  Tensor fresh;
  int64_t dim;
  Sizes sizes;
};

// How attention sees a cache: as [..., heads, sequence, width].
struct CacheView {
  Tensor of(Context& context, Tensor cache) const {
    if (headWidth != 0) {
      check(headWidth > 0 && cache.size(-1) % headWidth == 0, "a KV cache with sizes ", Shown{cache.sizes},
            " has no heads of width ", headWidth);
      Sizes sizes = copyOf(cache.sizes), strides = copyOf(cache.strides);
      sizes.back() /= headWidth, sizes.push_back(headWidth);
      strides.back() *= headWidth, strides.push_back(cache.stride(-1));
      cache = context.reinterpret(cache, std::move(sizes), std::move(strides));
    }
    if (!order.empty()) {
      Sizes sizes, strides;
      for (const int64_t dim : order)
        sizes.push_back(dim < 0 ? 1 : cache.sizes[dim]), strides.push_back(dim < 0 ? 1 : cache.strides[dim]);
      return context.reinterpret(cache, std::move(sizes), std::move(strides));
    }
    if (!mergesHeads) return cache;
    if (cache.sizes[0] > 1 && cache.sizes[1] > 1 && cache.strides[0] != cache.sizes[1] * cache.strides[1])
      cache = asContiguous(context, cache);
    Sizes sizes = withoutDim(cache.sizes, 0);
    sizes[0] *= cache.sizes[0];
    return context.reinterpret(cache, std::move(sizes),
                               withoutDim(cache.strides, cache.sizes[1] == 1 ? 1 : 0));
  }

  void checkFits(const Extension& extension) const {
    const int64_t own = std::ssize(extension.sizes), rank = own + (headWidth != 0);
    bool fits =
        rank >= (mergesHeads ? 4 : 2) &&
        (order.empty() || (std::ssize(order) - std::ranges::count(order, -1) == rank && !mergesHeads));
    for (int64_t dim = 0; fits && !order.empty() && dim < rank; ++dim)
      fits = std::ranges::count(order, dim) == 1;
    check(fits && extension.dim < own - 1 && extension.dim == (order.empty() ? rank - 2 : order.end()[-2]),
          "attention cannot read a KV cache with sizes ", Shown{extension.sizes}, " along dimension ",
          extension.dim, " in this view");
  }

  int64_t headWidth;
  SizesView order;
  bool mergesHeads;
};

}  // namespace

Results calls::cachedAttention(Context& context, Arguments& arguments) {
  const OptionalTensor pastKey = arguments.optionalTensor(), pastValue = arguments.optionalTensor();
  const int64_t dim = arguments.integer();
  const CacheView view{arguments.integer(), arguments.list(), arguments.flag()};
  const Tensor query = arguments.tensor();
  const Extension keys(context, pastKey, arguments.tensor(), dim),
      values(context, pastValue, arguments.tensor(), dim);
  view.checkFits(keys), view.checkFits(values);

  const Tensor key = context.result(keys.sizes), value = context.result(values.sizes);
  keys.copyFresh(context, key), values.copyFresh(context, value);
  std::optional<PastRows> past;
  if (keys.pastLength() > 0 && keys.pastLength() == values.pastLength()) {
    past = {view.of(context, *keys.past), view.of(context, *values.past)};
  } else {
    keys.copyPast(context, key), values.copyPast(context, value);
  }
  return {attend(context, query, view.of(context, key), view.of(context, value), arguments, past), key,
          value};
}

Results calls::appendCache(Context& context, Arguments& arguments) {
  const OptionalTensor given = arguments.optionalTensor();
  const Tensor fresh = arguments.tensor();
  const Extension extension(context, given, fresh, arguments.integer());
  const auto& [past, added, dim, sizes] = extension;
  Tensor whole;
  if (past && claimRows(context, *given, context.reinterpret(*given, sizes, copyOf(given->strides)), dim,
                        extension.pastLength())) {
    whole = context.view(*given, given->data, sizes, given->strides);
  } else {
    whole = allocateCache(context, sizes, dim);
    claimRows(context, whole, whole, dim, 0);
    extension.copyPast(context, whole);
  }
  extension.copyFresh(context, whole);
  return {whole};
}

Results calls::stackCache(Context& context, Arguments& arguments) {
  const OptionalTensor earlier = arguments.optionalTensor();
  const Tensor part = arguments.tensor();
  const int64_t rank = part.rank() + 1, axis = wrapDim(arguments.integer(), rank),
                count = arguments.integer(), dim = wrapDim(arguments.integer(), rank);
  checkDtype(part, DType::Float, "a KV cache");
  check(axis < streamDimsOf(rank, dim), "KV caches must be stacked before their rows");
  if (!earlier)
    return {context.view(part, part.data, withDim(part.sizes, axis, 1), withDim(part.strides, axis, 0))};

  checkDtype(*earlier, DType::Float, "a KV cache");
  check(earlier->rank() == rank && part.hasSizes(withoutDim(earlier->sizes, axis)),
        "KV caches need equal sizes to be stacked, but a stack of ", Shown{earlier->sizes}, " is given ",
        Shown{part.sizes});
  const int64_t index = earlier->sizes[axis];
  check(index > 0 && index < count, "a stack of ", count, " KV caches has no place ", index);
  const Sizes sizes = withDim(part.sizes, axis, index + 1);
  Sizes strides = copyOf(earlier->strides);

  // After a step in place, the parts lie in one buffer already.
  const std::span<uint8_t> storage = context.storageOf(part);
  if (!storage.empty() && storage.data() == context.storageOf(*earlier).data() &&
      std::ranges::equal(part.strides, withoutDim(strides, axis))) {
    const int64_t distance = part.as<float>() - earlier->as<float>();
    if (distance > 0 && (index == 1 || distance == index * strides[axis])) {
      strides[axis] = distance / index;
      return {context.view(*earlier, earlier->data, sizes, strides)};
    }
  }

  const auto slotOf = [&](const Tensor& stack) {
    return context.reinterpret(stack, withDim(part.sizes, axis, 1), copyOf(stack.strides),
                               index * stack.strides[axis]);
  };
  Tensor stack = *earlier;
  if (!claimRows(context, stack, slotOf(stack), dim, 0)) {
    stack = allocateCache(context, withDim(part.sizes, axis, count), dim);
    claimRows(context, stack, context.reinterpret(stack, sizes, copyOf(stack.strides)), dim, 0);
    copyElements(*earlier, context.reinterpret(stack, copyOf(earlier->sizes), copyOf(stack.strides)));
  }
  copyElements(context.reinterpret(part, withDim(part.sizes, axis, 1), withDim(part.strides, axis, 0)),
               slotOf(stack));
  return {context.view(stack, stack.data, sizes, stack.strides)};
}

}  // namespace jitquant::runtime
