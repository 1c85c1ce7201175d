// A chain of reshapes, permutations and rolls as one copy. torch copies at each reshape that strides cannot
// express, and twice for a roll in two dimensions. Here a dimension is a list of factors, each with its own
// stride, so that the steps only regroup those.
#include <cstring>
#include <numeric>

#include "runtime/operators/calls.h"
#include "runtime/operators/copy.h"
#include "runtime/operators/parallel.h"
#include "runtime/operators/pointwise.h"
#include "runtime/rearrangement.h"

namespace jitquant::runtime {
namespace {

class LazyView {
 public:
  LazyView(Context& context, const Tensor& input) : context_(context) { read(input); }

  int64_t rank() const { return std::ssize(dims_); }

  Sizes sizes() const {
    Sizes all;
    for (const Factors& dim : dims_) all.push_back(sizeOf(dim));
    return all;
  }

  // The dimensions from `first` up to `end` get these sizes, one of which may be -1.
  void reshape(int64_t first, int64_t end, SizesView wanted) {
    const Sizes old = sizes();
    const Sizes resolved = resolve(wanted, productOf(SizesView(old).subspan(first, end - first)));
    if (regroup(first, end, resolved)) return;
    const Tensor copy = context_.temporary(old, source_.dtype);
    copyTo(copy);
    read(copy);
    regroup(first, end, resolved);
  }

  void permute(SizesView order) {
    check(std::ssize(order) == rank(), "cannot permute ", rank(), " dimensions by ", Shown{order});
    std::vector<Factors> permuted;
    std::vector<bool> isTaken(rank());
    for (const int64_t given : order) {
      const int64_t dim = wrapDim(given, rank());
      check(!isTaken[dim], "a dimension is repeated in ", Shown{order});
      isTaken[dim] = true;
      permuted.push_back(dims_[dim]);
    }
    dims_ = std::move(permuted);
  }

  void transpose(int64_t first, int64_t second) { std::swap(dims_[first], dims_[second]); }

  // The table gets an entry for each position in this dimension and in those that were rolled before.
  void roll(int64_t dim, int64_t shift) {
    if (source_.numel() == 0) return;
    std::vector<Factor*> tabled;
    for (Factors& other : dims_) {
      for (Factor& factor : other) {
        if (&other != &dims_[dim] && factor.tableStride != 0) tabled.push_back(&factor);
      }
    }
    Factors all;
    for (const Factor* factor : tabled) all.push_back(*factor);
    all.insert(all.end(), dims_[dim].begin(), dims_[dim].end());
    Sizes table;
    for (const Position& position : positionsOf(all))
      table.push_back(position.offset + table_[position.entry]);
    const int64_t size = sizeOf(dims_[dim]), kept = (size - shift % size) % size;
    for (auto line = table.begin(); line != table.end(); line += size)
      std::rotate(line, line + kept, line + size);
    table_ = std::move(table);
    dims_[dim] = {{size, 0, 1}};
    for (int64_t i = std::ssize(tabled) - 1, stride = size; i >= 0; stride *= tabled[i--]->size)
      *tabled[i] = {tabled[i]->size, 0, stride};
  }

  // `output` is contiguous.
  void copyTo(const Tensor& output) const {
    if (output.numel() == 0) return;
    Factors factors = merged(0, rank());
    if (table_.size() > 1) return gatherRows(factors, output);
    Sizes extents, strides;
    for (const Factor& factor : factors) extents.push_back(factor.size), strides.push_back(factor.stride);
    const Tensor from = context_.reinterpret(source_, extents, strides),
                 to = context_.reinterpret(output, extents, contiguousStrides(extents));
    if (from.dtype == DType::Float) {
      Pointwise::identity().prepare(context_, {&from, 1}, to).run(context_.threads);
    } else {
      copyElements(from, to);
    }
  }

 private:
  // An element lies at the sum of its indices times `stride`, plus the table's entry at that with
  // `tableStride`.
  struct Factor {
    int64_t size, stride, tableStride;
  };
  using Factors = std::vector<Factor>;  // the outermost first
  struct Position {
    int64_t offset, entry;
  };

  void read(const Tensor& tensor) {
    source_ = tensor;
    table_ = {0};
    dims_.clear();
    for (int64_t dim = 0; dim < tensor.rank(); ++dim)
      dims_.push_back({{tensor.size(dim), tensor.stride(dim), 0}});
  }

  static int64_t sizeOf(const Factors& factors) {
    int64_t size = 1;
    for (const Factor& factor : factors) size *= factor.size;
    return size;
  }

  static Sizes resolve(SizesView wanted, int64_t count) {
    Sizes sizes = copyOf(wanted);
    const auto open = std::ranges::find(sizes, -1);
    if (open != sizes.end()) *open = 1;
    const int64_t known =
        std::ranges::all_of(sizes, [](int64_t size) { return size >= 0; }) ? productOf(sizes) : -1;
    check(open == sizes.end() ? known == count : known > 0 && count % known == 0, "shape ", Shown{wanted},
          " is invalid for input of size ", count);
    if (open != sizes.end()) *open = count / known;
    return sizes;
  }

  // The factors of these dimensions, as few as possible.
  Factors merged(int64_t first, int64_t end) const {
    Factors all;
    for (int64_t dim = first; dim < end; ++dim) {
      for (const Factor& factor : dims_[dim]) {
        if (factor.size == 1) continue;
        if (!all.empty() && all.back().stride == factor.size * factor.stride &&
            all.back().tableStride == factor.size * factor.tableStride) {
          all.back() = {all.back().size * factor.size, factor.stride, factor.tableStride};
        } else {
          all.push_back(factor);
        }
      }
    }
    return all;
  }

  // False if a new dimension would end inside a factor that it does not divide.
  bool regroup(int64_t first, int64_t end, SizesView sizes) {
    Factors rest = merged(first, end);
    auto next = rest.begin();
    std::vector<Factors> groups;
    for (int64_t missing : sizes) {
      Factors& group = groups.emplace_back();
      if (source_.numel() == 0) group.push_back({std::exchange(missing, 1), 0, 0});
      while (missing > 1) {
        const int64_t size = std::min(missing, next->size), inner = next->size / size;
        if (missing % size != 0 || next->size % size != 0) return false;
        group.push_back({size, next->stride * inner, next->tableStride * inner});
        missing /= size;
        if ((next->size = inner) == 1) ++next;
      }
    }
    dims_.insert(dims_.erase(dims_.begin() + first, dims_.begin() + end), groups.begin(), groups.end());
    return true;
  }

  static std::vector<Position> positionsOf(const Factors& factors) {
    std::vector<Position> positions{{0, 0}};
    for (const Factor& factor : factors) {
      std::vector<Position> finer;
      finer.reserve(positions.size() * factor.size);
      for (const Position& outer : positions) {
        for (int64_t i = 0; i < factor.size; ++i)
          finer.push_back({outer.offset + i * factor.stride, outer.entry + i * factor.tableStride});
      }
      positions = std::move(finer);
    }
    return positions;
  }

  void gatherRows(Factors& factors, const Tensor& output) const {
    const Factor inner = factors.back();
    factors.pop_back();
    const std::vector<Position> rows = positionsOf(factors);
    const int64_t bytes = bytesOf(source_.dtype);
    forEachRow(context_.threads, std::ssize(rows), inner.size, [&](int64_t row) {
      const uint8_t* from = source_.as<uint8_t>() + rows[row].offset * bytes;
      const int64_t* entries = &table_[rows[row].entry];
      uint8_t* to = output.as<uint8_t>() + row * inner.size * bytes;
      const auto copyEach = [&](int64_t width) {
        for (int64_t i = 0; i < inner.size; ++i)
          std::memcpy(to + i * width, from + (i * inner.stride + entries[i * inner.tableStride]) * width,
                      width);
      };
      if (inner.stride == 1 && inner.tableStride == 0) {
        std::memcpy(to, from + *entries * bytes, inner.size * bytes);
      } else {
        bytes == sizeof(float) ? copyEach(sizeof(float)) : copyEach(bytes);
      }
    });
  }

  Context& context_;
  Tensor source_;
  Sizes table_;
  std::vector<Factors> dims_;
};

void applyStep(LazyView& view, Rearrangement kind, SizesView numbers) {
  const auto dimAt = [&](size_t i) {
    check(i < numbers.size() && view.rank() > 0, "a step of a rearrangement lacks a dimension");
    return wrapDim(numbers[i], view.rank());
  };
  switch (kind) {
    case Rearrangement::Reshape:
      return view.reshape(0, view.rank(), numbers);
    case Rearrangement::Permute:
      return view.permute(numbers);
    case Rearrangement::Transpose:
      return view.transpose(dimAt(0), dimAt(1));
    case Rearrangement::Flatten: {
      const int64_t first = dimAt(0), end = dimAt(1) + 1;
      check(first < end, "flatten cannot start after its end");
      const Sizes sizes = view.sizes();
      return view.reshape(first, end, std::array{productOf(SizesView(sizes).subspan(first, end - first))});
    }
    case Rearrangement::Unflatten: {
      const int64_t dim = dimAt(0);
      return view.reshape(dim, dim + 1, numbers.subspan(1));
    }
    default:
      check(kind == Rearrangement::Roll && numbers.size() % 2 == 0,
            "there is no such step of a rearrangement");
      for (size_t i = 0, count = numbers.size() / 2; i < count; ++i) view.roll(dimAt(count + i), numbers[i]);
  }
}

}  // namespace

Results calls::rearrange(Context& context, Arguments& arguments) {
  const Tensor input = arguments.tensor();
  if (input.dtype == DType::Other) checkDtype(input, DType::Float, "the input");
  LazyView view(context, input);
  for (SizesView steps = arguments.list(); !steps.empty(); steps = steps.subspan(2 + steps[1])) {
    check(steps.size() >= 2 && steps[1] >= 0 && steps[1] <= std::ssize(steps) - 2,
          "a step of a rearrangement is cut short");
    applyStep(view, static_cast<Rearrangement>(steps[0]), steps.subspan(2, steps[1]));
  }
  const Tensor result = context.result(view.sizes(), input.dtype);
  view.copyTo(result);
  return {result};
}

}  // namespace jitquant::runtime
