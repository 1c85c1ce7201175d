#include "backend/native/graph/key_views.h"

namespace jitquant::native {
namespace {

constexpr size_t kMaxViews = 16;
constexpr int64_t kRepeated = -1;

// A dimension of the source, or a repetition. Those of size 1 are left out.
struct Factor {
  int64_t dim;
  Extent size;
};

// The factors of one dimension of a view, the slowest first.
using Factors = std::vector<Factor>;
using MaybeExtents = std::vector<std::optional<Extent>>;

Extent sizeOf(const Factors& factors) {
  Extent size;
  for (const Factor& factor : factors) size = size * factor.size;
  return size;
}

// The one tensor that a `cat` or a `stack` joins with itself.
Value* repeatedPartOf(Node* node) {
  Node* list = isAnyOf(node, {"aten::cat", "aten::stack"}) ? node->input(0)->node() : nullptr;
  if (!list || list->kind() != prim::ListConstruct || !soleUser(list->output()) || list->inputs().size() < 2)
    return nullptr;
  return std::ranges::count(list->inputs(), list->input(0)) == std::ssize(list->inputs()) ? list->input(0)
                                                                                          : nullptr;
}

class DimTracker {
 public:
  DimTracker(const Extents& source, NativeGraph& graph)
      : graph_(graph), source_(source), rank_(std::ssize(source)) {
    for (int64_t dim = 0; dim < rank_; ++dim) dims_.push_back(factorsOf(dim));
  }

  // False if the op's effect is not known.
  bool apply(Node* node) {
    if (isAnyOf(node, {"aten::contiguous", "aten::clone", "aten::detach"})) return true;
    if (isAnyOf(node, {"aten::view", "aten::reshape"})) return reshape(sizesIn(node->input(1)));
    if (is(node, "aten::expand")) return expand(node->input(1));
    if (is(node, "aten::permute")) return permute(node->input(1));
    if (isAnyOf(node, {"aten::repeat", "aten::tile"})) return tile(sizesIn(node->input(1)));
    if (is(node, "aten::mT")) return dims_.size() >= 2 && (std::swap(dims_.end()[-2], dims_.back()), true);
    const bool addsDim = isAnyOf(node, {"aten::unsqueeze", "aten::stack"});
    const auto dim = indexOf(node->input(is(node, "aten::repeat_interleave") ? 2 : 1), addsDim);
    if (!dim) return false;
    if (addsDim) dims_.emplace(dims_.begin() + *dim);
    if (repeatedPartOf(node)) return repeat(*dim, Extent{std::ssize(node->input(0)->node()->inputs())}, true);
    if (is(node, "aten::repeat_interleave"))
      return repeat(*dim, graph_.shapes.extentOf(node->input(1)), false);
    if (is(node, "aten::index_select")) return select(*dim, node->input(2));
    if (is(node, "aten::unflatten")) return regroup(*dim, *dim, sizesIn(node->input(2)));
    if (addsDim) return true;
    const auto other = indexOf(node->input(2));
    if (other && is(node, "aten::transpose")) return std::swap(dims_[*dim], dims_[*other]), true;
    return other && *other >= *dim && regroup(*dim, *other, {std::nullopt});
  }

  std::optional<KeyView> viewFrom(Value* source) {
    if (dims_.size() < 2) return std::nullopt;
    KeyView view{source, headWidth_};
    if (dims_.size() > 2) view.repeats = takeRepeats(dims_.end()[-3]);
    if (dims_.end()[-2].size() == 1) view.sequenceDim = dims_.end()[-2][0].dim;
    view.mergesHeads = mergesFirstTwo();
    if (view.mergesHeads) return view;

    std::deque<int64_t> ones;
    for (int64_t dim = 0; dim < std::ssize(source_); ++dim) {
      if (source_[dim] == Extent()) ones.push_back(dim);
    }
    for (const Factors& factors : dims_) {
      if (factors.size() > 1 || (factors.size() == 1 && factors[0].dim == kRepeated)) return std::nullopt;
      view.order.push_back(!factors.empty() ? factors[0].dim : ones.empty() ? -1 : ones.front());
      if (factors.empty() && !ones.empty()) ones.pop_front();
    }
    if (view.order.size() == source_.size() && std::ranges::is_sorted(view.order)) view.order.clear();
    return ones.empty() ? std::optional(view) : std::nullopt;
  }

 private:
  Factors factorsOf(int64_t dim) const {
    return source_[dim] == Extent() ? Factors() : Factors{{dim, source_[dim]}};
  }

  std::optional<int64_t> indexOf(std::optional<double> dim, int64_t spare = 0) const {
    const int64_t rank = std::ssize(dims_) + spare;
    return dim && *dim >= -rank && *dim < rank ? std::optional((static_cast<int64_t>(*dim) + rank) % rank)
                                               : std::nullopt;
  }
  std::optional<int64_t> indexOf(Value* dim, int64_t spare = 0) const {
    return indexOf(graph_.number(dim), spare);
  }

  std::optional<std::vector<int64_t>> intsIn(Value* list) const {
    return graph_.statics.isLate(list) || !list->type()->cast<c10::ListType>() ? std::nullopt
                                                                               : graph_.statics.ints(list);
  }

  // Empty if not even their number is known.
  MaybeExtents sizesIn(Value* list) const {
    MaybeExtents sizes;
    if (const auto numbers = intsIn(list)) {
      for (const int64_t size : *numbers)
        sizes.push_back(size >= 0 ? std::optional(Extent{size}) : std::nullopt);
    } else if (list->node()->kind() == prim::ListConstruct && !graph_.aliasing.isWritten(list)) {
      for (Value* size : list->node()->inputs()) sizes.push_back(graph_.shapes.extentOf(size));
    }
    return sizes;
  }

  bool repeat(int64_t dim, const std::optional<Extent>& times, bool inTurn) {
    if (!times || times->number().value_or(0) < 1) return false;
    if (*times != Extent())
      dims_[dim].insert(inTurn ? dims_[dim].begin() : dims_[dim].end(), {kRepeated, *times});
    return true;
  }

  bool tile(const MaybeExtents& times) {
    bool isKnown = times.size() == dims_.size();
    for (int64_t dim = 0; isKnown && dim < std::ssize(dims_); ++dim) isKnown = repeat(dim, times[dim], true);
    return isKnown;
  }

  bool expand(Value* list) {
    const MaybeExtents sizes = sizesIn(list);
    bool isKnown = sizes.size() == dims_.size();
    for (int64_t dim = 0; isKnown && dim < std::ssize(dims_); ++dim) {
      const bool isKept = sizes[dim] ? *sizes[dim] == sizeOf(dims_[dim])
                                     : intsIn(list) || graph_.number(list->node()->input(dim)) == -1;
      isKnown = isKept || (dims_[dim].empty() && repeat(dim, sizes[dim], false));
    }
    return isKnown;
  }

  // Indices such as 0 0 1 1, or 0 1 0 1.
  bool select(int64_t dim, Value* indices) {
    const auto known = graph_.statics.isLate(indices) ? std::nullopt : graph_.statics.tensor(indices);
    const int64_t size = sizeOf(dims_[dim]).number().value_or(0);
    if (!known || known->dim() != 1 || size == 0 || known->numel() == 0 || known->numel() % size != 0)
      return false;
    const int64_t times = known->numel() / size;
    const at::Tensor each = at::arange(size, known->options());
    return known->equal(each.repeat_interleave(times))
               ? repeat(dim, Extent{times}, false)
               : known->equal(each.repeat(times)) && repeat(dim, Extent{times}, true);
  }

  bool permute(Value* list) {
    std::vector<Factors> permuted;
    std::set<int64_t> seen;
    for (const int64_t dim : intsIn(list).value_or(std::vector<int64_t>())) {
      const auto index = indexOf(static_cast<double>(dim));
      if (!index || !seen.insert(*index).second) return false;
      permuted.push_back(dims_[*index]);
    }
    return std::exchange(dims_, permuted).size() == permuted.size();
  }

  bool reshape(const MaybeExtents& sizes) { return regroup(0, std::ssize(dims_) - 1, sizes); }

  // Gives these dimensions new sizes. They are matched from both ends, and one that is not known gets the
  // rest.
  bool regroup(int64_t first, int64_t last, const MaybeExtents& sizes) {
    if (sizes.empty()) return false;
    Factors rest;
    for (int64_t dim = first; dim <= last; ++dim)
      rest.insert(rest.end(), dims_[dim].begin(), dims_[dim].end());
    if (sizes.size() >= 2) splitHeads(rest, sizes.end()[-2], sizes.back());
    std::vector<Factors> groups(sizes.size());
    const auto take = [&](size_t index, bool fromFront) {
      for (size_t count = 0; sizes[index] && count <= rest.size(); ++count) {
        const auto begin = fromFront ? rest.begin() : rest.end() - count;
        if (sizeOf(groups[index] = Factors(begin, begin + count)) != *sizes[index]) continue;
        rest.erase(begin, begin + count);
        return true;
      }
      return false;
    };
    size_t left = 0, right = sizes.size() - 1;
    while (left < right && take(left, true)) ++left;
    while (left < right && take(right, false)) --right;
    groups[left] = rest;
    dims_.erase(dims_.begin() + first, dims_.begin() + last + 1);
    dims_.insert(dims_.begin() + first, groups.begin(), groups.end());
    return left == right;
  }

  // If the last dimension of the source is to become two, they count as two of the source from here on.
  void splitHeads(Factors& factors, const std::optional<Extent>& heads, const std::optional<Extent>& width) {
    if (headWidth_ != 0 || factors.empty() || factors.back().dim != rank_ - 1) return;
    const auto numberOf = [](const std::optional<Extent>& size) {
      return size ? size->number().value_or(0) : 0;
    };
    const int64_t whole = numberOf(source_.back()), part = numberOf(width) > 0 ? numberOf(width)
                                                           : numberOf(heads) > 0 && !width
                                                               ? whole / numberOf(heads)
                                                               : 0;
    if (part <= 1 || part >= whole || whole % part != 0) return;
    headWidth_ = part;
    source_.back() = {whole / part};
    source_.push_back({part});
    factors.back().size = source_[rank_ - 1];
    factors.push_back({rank_, source_[rank_]});
  }

  static int64_t takeRepeats(Factors& heads) {
    const bool isLast = !heads.empty() && heads.back().dim == kRepeated;
    if (!isLast && (heads.empty() || heads.front().dim != kRepeated)) return 1;
    const auto repeated = isLast ? heads.end() - 1 : heads.begin();
    const int64_t times = repeated->size.factor;
    heads.erase(repeated);
    return isLast ? times : -times;
  }

  bool mergesFirstTwo() const {
    if (headWidth_ != 0 || rank_ < 4 || std::ssize(dims_) != rank_ - 1) return false;
    for (int64_t dim = 1; dim < rank_; ++dim) {
      Factors wanted = factorsOf(dim);
      if (dim == 1 && !factorsOf(0).empty()) wanted.insert(wanted.begin(), factorsOf(0)[0]);
      if (!std::ranges::equal(dims_[dim - 1], wanted, {}, &Factor::dim, &Factor::dim)) return false;
    }
    return true;
  }

  NativeGraph& graph_;
  Extents source_;
  const int64_t rank_;  // before any split
  int64_t headWidth_ = 0;
  std::vector<Factors> dims_;
};

}  // namespace

std::vector<Value*> viewChainOf(Value* operand, NativeGraph& graph) {
  std::vector<Value*> chain{operand};
  while (chain.size() < kMaxViews && graph.isNeverWritten(chain.back())) {
    Node* node = chain.back()->node();
    const bool isView = isAnyOf(node, {"aten::contiguous", "aten::clone", "aten::detach", "aten::view",
                                       "aten::reshape", "aten::expand", "aten::permute", "aten::transpose",
                                       "aten::mT", "aten::unsqueeze", "aten::flatten", "aten::unflatten",
                                       "aten::repeat", "aten::tile", "aten::index_select"}) ||
                        (is(node, "aten::repeat_interleave") && argument(node, "dim"));
    Value* input = isView ? node->input(0) : repeatedPartOf(node);
    if (!input || !graph.isNeverWritten(input)) break;
    chain.push_back(input);
  }
  return chain;
}

std::optional<KeyView> keyViewOf(std::span<Value* const> chain, NativeGraph& graph) {
  const auto extents = graph.shapes.extentsOf(chain.back());
  if (!extents || extents->empty()) return std::nullopt;
  DimTracker tracker(*extents, graph);
  for (Value* view : chain.first(chain.size() - 1) | std::views::reverse) {
    if (!tracker.apply(view->node())) return std::nullopt;
  }
  return tracker.viewFrom(chain.back());
}

}  // namespace jitquant::native
