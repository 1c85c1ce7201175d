// Rotary position embeddings (RoPE) become one op. A row's elements make pairs (a, b): its two halves, or its
// neighbours. With `join` for the `cat` or `stack` that puts them back, there are two formulas:
//
//   x * cos + join(-b, a) * sin           join(a * cos - b * sin, b * cos + a * sin)
#include "backend/native/passes/passes.h"

namespace jitquant::native {
namespace {

// One element of each pair of `whole`.
struct Side {
  bool isOtherSideOf(const Side& other) const {
    return whole == other.whole && isInterleaved == other.isInterleaved && index != other.index;
  }

  Value* whole;
  int64_t index, width;
  bool isInterleaved, hasPairDim = false;  // with that, `whole` is [..., width / 2, 2]
};

struct Signed {
  Value* value;
  bool isNegated = false;
};

struct Product {
  std::array<Value*, 2> factors;
  bool isNegated;
};

struct Join {
  Value *first, *second;
  bool isInterleaved;
};

struct FoundRope {
  Side side;
  Value *cos, *sin;
  bool negatesSin, hasFactorPerPair;
  bool givesPairDim = false;
};

// For one candidate.
class RopeMatcher {
 public:
  explicit RopeMatcher(NativeGraph& graph) : graph_(graph) {}

  Match<FoundRope> match(Node* last) {
    if (last->outputs().size() != 1 || graph_.needsGradient(last) || graph_.statics.isStatic(last->output()))
      return {};
    const auto found =
        isAnyOf(last, {"aten::add", "aten::sub"}) ? matchRows(last->output()) : matchPairs(last);
    if (!found) return obstacle_ ? Declined{*obstacle_} : Match<FoundRope>();
    const int64_t factorWidth = found->side.width / (found->hasFactorPerPair ? 2 : 1);
    const auto fits = [&](Value* factor) {
      const auto extents = graph_.shapes.extentsOf(factor);
      return graph_.isFloat32(factor) &&
             (!extents ||
              (!extents->empty() && extents->back().number().value_or(factorWidth) == factorWidth));
    };
    if (!graph_.isFloat32(found->side.whole) || !fits(found->cos) || !fits(found->sin))
      return Declined{"its operands are not known to be float32 of one width"};
    if (!std::ranges::all_of(visited_, [&](Value* tensor) {
          return tensor == last->output() || graph_.isNeverWritten(tensor);
        }))
      return kChangedInPlace;
    if (graph_.isLayoutObserved(last->output())) return kLayoutIsObserved;
    return *found;
  }

 private:
  std::optional<FoundRope> matchRows(Value* sum) {
    const auto terms = termsOf(sum);
    for (int choice = 0; terms && choice < 8; ++choice) {
      const Product &straight = (*terms)[choice & 1], &turned = (*terms)[~choice & 1];
      const int own = choice >> 1 & 1, other = choice >> 2;
      const auto join = straight.isNegated ? std::nullopt : joinOf(turned.factors[other]);
      if (!join) continue;
      const Signed first = unsign(join->first), second = unsign(join->second);
      if (first.isNegated == second.isNegated) continue;
      const auto b = sideOf(first.value), a = sideOf(second.value);
      if (a && b && a->index == 0 && a->isOtherSideOf(*b) && a->isInterleaved == join->isInterleaved &&
          holdsRows(straight.factors[own], *a))
        return FoundRope{*a, straight.factors[1 - own], turned.factors[1 - other],
                         turned.isNegated == first.isNegated, false};
      if (is(first.value->node(), "aten::slice") && !obstacle_)
        obstacle_ = "it does not swap the two halves of the last dimension";
    }
    return std::nullopt;
  }

  std::optional<FoundRope> matchPairs(Node* last) {
    const bool givesPairDim = is(last, "aten::stack");
    // The match is then made at that node.
    if (givesPairDim && soleUser(last->output()) && flattensPairs(soleUser(last->output())))
      return std::nullopt;
    const auto join = givesPairDim ? partsOf(last) : joinOf(last->output());
    const auto first = join ? termsOf(join->first) : std::nullopt,
               second = first ? termsOf(join->second) : std::nullopt;
    if (!second) return std::nullopt;
    struct Term {
      Side side;
      Value* factor;
      bool isNegated;
    };
    std::optional<Term> matrix[2][2];  // by the side of the result and that of the input
    for (int row = 0; row < 2; ++row) {
      for (const Product& product : row == 0 ? *first : *second) {
        const auto left = sideOf(product.factors[0]), right = sideOf(product.factors[1]);
        // The factors may be the sides of a table too, but those come from no layer.
        const bool takesLeft = left && (!right || isFromLayer(left->whole) || !isFromLayer(right->whole));
        if (const auto& side = takesLeft ? left : right)
          matrix[row][side->index] = Term{*side, product.factors[takesLeft], product.isNegated};
      }
    }
    const auto &aCos = matrix[0][0], &bSin = matrix[0][1], &aSin = matrix[1][0], &bCos = matrix[1][1];
    if (!aCos || !bSin || !aSin || !bCos || !aCos->side.isOtherSideOf(bSin->side) ||
        !aCos->side.isOtherSideOf(bCos->side) || !aSin->side.isOtherSideOf(bCos->side) ||
        aCos->side.isInterleaved != join->isInterleaved || aCos->isNegated || bCos->isNegated ||
        aSin->isNegated == bSin->isNegated || !areEqual(aCos->factor, bCos->factor) ||
        !areEqual(aSin->factor, bSin->factor))
      return obstacle_.reset(), std::nullopt;
    return FoundRope{aCos->side, aCos->factor, aSin->factor, aSin->isNegated, true, givesPairDim};
  }

  // The parsers note each tensor that they pass.

  Signed unsign(Value* value) {
    visited_.push_back(value);
    if (!is(value->node(), "aten::neg")) return {value};
    const Signed inner = unsign(value->node()->input(0));
    return {inner.value, !inner.isNegated};
  }

  std::optional<std::array<Product, 2>> termsOf(Value* sum) {
    Node* node = sum->node();
    if (!isAnyOf(node, {"aten::add", "aten::sub"}) || node->inputs().size() != 3 ||
        graph_.number(node->input(2)) != 1)
      return std::nullopt;
    visited_.push_back(sum);
    std::array<Product, 2> terms;
    for (int i = 0; i < 2; ++i) {
      const Signed term = unsign(node->input(i));
      Node* product = term.value->node();
      if (!is(product, "aten::mul") || product->inputs().size() != 2 ||
          !std::ranges::all_of(product->inputs(), isTensor))
        return std::nullopt;
      const Signed left = unsign(product->input(0)), right = unsign(product->input(1));
      const bool isSubtracted = i == 1 && is(node, "aten::sub");
      terms[i] = {{left.value, right.value},
                  (isSubtracted != term.isNegated) != (left.isNegated != right.isNegated)};
    }
    return terms;
  }

  std::optional<Join> partsOf(Node* node) {
    Node* list = isAnyOf(node, {"aten::cat", "aten::stack"}) && node->inputs().size() == 2
                     ? node->input(0)->node()
                     : nullptr;
    if (!list || list->kind() != prim::ListConstruct || !soleUser(list->output()) ||
        list->inputs().size() != 2 || graph_.dimFromEnd(node->output(), node->input(1)) != -1)
      return std::nullopt;
    visited_.push_back(node->output());
    return Join{list->input(0), list->input(1), is(node, "aten::stack")};
  }

  std::optional<Join> joinOf(Value* rows) {
    Node* node = rows->node();
    if (is(node, "aten::cat")) return partsOf(node);
    return flattensPairs(node) && is(node->input(0)->node(), "aten::stack") ? partsOf(node->input(0)->node())
                                                                            : std::nullopt;
  }

  bool flattensPairs(Node* node) const {
    if (is(node, "aten::flatten"))
      return node->inputs().size() == 3 && graph_.dimFromEnd(node->input(0), node->input(1)) == -2 &&
             graph_.dimFromEnd(node->input(0), node->input(2)) == -1;
    return isAnyOf(node, {"aten::view", "aten::reshape"}) && isFlattened(node->output(), node->input(0));
  }

  bool isFlattened(Value* rows, Value* pairs) const {
    auto extents = graph_.shapes.extentsOf(pairs);
    if (!extents || extents->size() < 2) return false;
    extents->end()[-2] = extents->end()[-2] * extents->back();
    extents->pop_back();
    return extents == graph_.shapes.extentsOf(rows);
  }

  bool holdsRows(Value* rows, const Side& side) const {
    if (!side.hasPairDim) return rows == side.whole;
    Node* view = side.whole->node();
    return isAnyOf(view, {"aten::view", "aten::reshape", "aten::unflatten"}) && view->input(0) == rows &&
           isFlattened(rows, side.whole);
  }

  std::optional<Side> sideOf(Value* part) {
    Node* node = part->node();
    const bool isUnpacked = node->kind() == prim::ListUnpack;
    if (isUnpacked && (node->outputs().size() != 2 || !soleUser(node->input()))) return std::nullopt;
    if (isUnpacked) node = node->input()->node();
    const bool picks = isAnyOf(node, {"aten::select", "aten::unbind"}),
               splits = isAnyOf(node, {"aten::chunk", "aten::split", "aten::split_with_sizes"});
    if (!(picks || splits || isAnyOf(node, {"aten::slice", "aten::narrow"})) || !isTensor(node->input(0)))
      return std::nullopt;
    Value* whole = node->input(0);
    if (graph_.dimFromEnd(whole, node->input(splits ? 2 : 1)) != -1) return std::nullopt;
    visited_.push_back(whole);
    const Extents extents = graph_.shapes.extentsOf(whole).value_or(Extents());
    const auto sizeAt = [&](int64_t fromEnd) {
      return std::ssize(extents) < fromEnd ? 0 : extents.end()[-fromEnd].number().value_or(0);
    };
    const int64_t width = picks ? 2 * sizeAt(2) : sizeAt(1), half = width / 2,
                  offset = static_cast<int64_t>(part->offset());
    if (half < 2 || width % 2 != 0 || (picks && sizeAt(1) != 2))
      return obstacle_ = "the width of its heads is not known to be even", std::nullopt;
    // As an index from 0 to `size`, or -1.
    const auto bound = [&](size_t input, int64_t usual, int64_t size) -> int64_t {
      const auto given = node->input(input)->mustBeNone() ? usual : graph_.number(node->input(input));
      return !given ? -1
                    : static_cast<int64_t>(std::clamp<double>(*given < 0 ? *given + size : *given, 0, size));
    };
    if (picks) {
      const int64_t index = isUnpacked ? offset : bound(2, 0, 2);
      return index == 0 || index == 1 ? std::optional(Side{whole, index, width, true, true}) : std::nullopt;
    }
    if (splits) {
      const auto sizes =
          graph_.statics.isLate(node->input(1)) ? std::nullopt : graph_.statics.ints(node->input(1));
      const bool halves = is(node, "aten::chunk") ? graph_.number(node->input(1)) == 2
                                                  : sizes && !sizes->empty() && sizes->front() == half;
      return halves ? std::optional(Side{whole, offset, width, false}) : std::nullopt;
    }
    const int64_t start = bound(2, 0, width),
                  end = bound(3, width, width) + (is(node, "aten::narrow") ? start : 0);
    const auto step = is(node, "aten::narrow") ? 1 : graph_.number(node->input(4));
    if (step == 1 && (start == 0 || start == half) && end == start + half)
      return Side{whole, start / half, width, false};
    if (step == 2 && (start == 0 || start == 1) && end >= width - 1 + start)
      return Side{whole, start, width, true};
    return std::nullopt;
  }

  bool isFromLayer(Value* value) const {
    for (int step = 0; step < 8 && !value->node()->inputs().empty();
         ++step, value = value->node()->input(0)) {
      if (graph_.producerOf(value)) return true;
    }
    return false;
  }

  // A model may take the same slice of its table twice.
  bool areEqual(Value* first, Value* second) {
    if (first == second) return true;
    if (graph_.statics.isStatic(first))
      return graph_.statics.identity(first) == graph_.statics.identity(second);
    Node *one = first->node(), *other = second->node();
    if (!isAnyOf(one, {"aten::select", "aten::slice", "aten::unsqueeze"}) || one->kind() != other->kind())
      return false;
    visited_.insert(visited_.end(), {one->input(0), other->input(0)});
    return std::ranges::equal(one->inputs(), other->inputs(),
                              [&](Value* a, Value* b) { return areEqual(a, b); });
  }

  NativeGraph& graph_;
  std::vector<Value*> visited_;
  Reason obstacle_;
};

}  // namespace

void raiseRope(NativeGraph& graph) {
  for (Node* node : allNodes(graph.script)) {
    const auto found = graph.accept(RopeMatcher(graph).match(node), node, "RoPE");
    if (!found) continue;
    RopeOp& op = graph.insert<RopeOp>(node);
    Builder builder = Builder::before(op.node);
    op.input = found->side.hasPairDim ? builder.call("aten::flatten", {found->side.whole, -2, -1})
                                      : found->side.whole;
    op.cos = found->cos;
    op.sin = found->negatesSin ? builder.call("aten::neg", {found->sin}) : found->sin;
    op.isInterleaved = found->side.isInterleaved;
    op.hasFactorPerPair = found->hasFactorPerPair;
    graph.creditLayer(node, op);
    graph.replace(
        node->output(),
        !found->givesPairDim
            ? op.output()
            : Builder::before(node).call("aten::unflatten",
                                         {op.output(), -1, std::vector<int64_t>{found->side.width / 2, 2}}));
  }
}

}  // namespace jitquant::native
