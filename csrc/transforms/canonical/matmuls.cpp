#include "ir/builder.h"
#include "ir/marks.h"
#include "ops/einsum.h"
#include "transforms/canonical/canonicalize.h"
#include "transforms/writes.h"

namespace jitquant {
namespace {

// These ops were no layers in older releases, so those that they become are numbered last.
constexpr int kMatmulGeneration = 3;

// einsum broadcasts a summed dimension of size one, which matmul refuses.
constexpr const char* kWithSameK = R"(
def f(right: Tensor, k: int) -> Tensor:
    if right.size(-2) != k:
        right = right.sum([-2], True) if k == 1 else right.repeat_interleave(k, -2)
    return right
)";

class EinsumRewriter {
 public:
  EinsumRewriter(Node* einsum, Shapes& shapes) : builder_(Builder::before(einsum)), shapes_(shapes) {}

  // Null if it stays an einsum.
  Value* rewrite(Contraction product) {
    if (isWeight(product.left, product.ofLeft, product)) product.swapOperands();
    if (isWeight(product.right, product.ofRight, product) && !product.n.empty()) return linear(product);
    // The result then needs no transposition.
    if (!product.m.empty() && !product.n.empty() &&
        product.ofResult.fromEnd(product.n.back()) < product.ofResult.fromEnd(product.m.front()))
      product.swapOperands();
    return matmul(product);
  }

 private:
  bool isWeight(Value* operand, const Subscripts& subscripts, const Contraction& product) {
    const auto weight = shapes_.statics.tensor(operand);
    return weight && product.batch.empty() && !subscripts.hasEllipsis && weight->layout() == at::kStrided &&
           weight->scalar_type() == at::kFloat && weight->dim() == std::ssize(subscripts.labels);
  }

  Extent sizeOf(Value* tensor, const Subscripts& subscripts, char label) {
    return sizeAtLabel(tensor, subscripts, label, shapes_);
  }

  bool hasSameK(const Contraction& product) {
    return std::ranges::all_of(product.k, [&](char label) {
      return sizeOf(product.left, product.ofLeft, label) == sizeOf(product.right, product.ofRight, label);
    });
  }

  // A permute also refuses another rank, as einsum does, so it is left out only if the rank is proved.
  Value* arrange(Value* tensor, Subscripts from, const std::string& to, bool checksRank = true) {
    if (from.labels == to && (!checksRank || shapes_.rankOf(tensor) == std::ssize(to))) return tensor;
    if (!from.hasEllipsis) {
      std::vector<int64_t> order;
      for (const char label : to) order.push_back(static_cast<int64_t>(from.labels.find(label)));
      return builder_.call("aten::permute", {tensor, order});
    }
    for (size_t i = 0; i < to.size(); ++i) {
      if (from.labels[i] == to[i]) continue;
      tensor = builder_.call("aten::transpose", {tensor, from.fromEnd(from.labels[i]), from.fromEnd(to[i])});
      std::swap(from.labels[i], from.labels[from.labels.find(to[i])]);
    }
    return tensor;
  }

  // Makes one dimension of the `count` that end at `last`.
  Value* merge(Value* tensor, size_t count, int64_t last) {
    if (count == 0) return builder_.call("aten::unsqueeze", {tensor, last});
    return count == 1
               ? tensor
               : builder_.call("aten::flatten", {tensor, last + 1 - static_cast<int64_t>(count), last});
  }

  // The reverse, with the sizes that `operand` has for these labels.
  Value* split(Value* tensor, int64_t dim, const std::string& labels, Value* operand,
               const Subscripts& subscripts) {
    if (labels.size() == 1) return tensor;
    if (labels.empty()) return builder_.call("aten::select", {tensor, dim, 0});
    std::vector<Value*> sizes;
    for (const char label : labels)
      sizes.push_back(builder_.call("aten::size", {operand, subscripts.fromEnd(label)}, c10::IntType::get()));
    return builder_.call("aten::unflatten", {tensor, dim, builder_.list(c10::IntType::get(), sizes)});
  }

  Value* inResultOrder(Value* tensor, const Contraction& product) {
    return arrange(tensor, {product.batch + product.m + product.n, product.ofResult.hasEllipsis},
                   product.ofResult.labels, false);
  }

  Value* linear(const Contraction& product) {
    const bool isSure = hasSameK(product);
    if (!isSure &&
        (product.k.size() > 1 || sizeOf(product.right, product.ofRight, product.k[0]) == Extent() ||
         sizeOf(product.left, product.ofLeft, product.k[0]).number()))
      return nullptr;
    Value* rows = merge(arrange(product.left, product.ofLeft, product.m + product.k), product.k.size(), -1);
    Value* weight = arrange(product.right, product.ofRight, product.n + product.k);
    weight = merge(merge(weight, product.k.size(), -1), product.n.size(), -2);
    Value* result =
        markGeneration(builder_.call("aten::linear", {rows, weight, IValue()}), kMatmulGeneration);
    return inResultOrder(split(result, -1, product.n, product.right, product.ofRight), product);
  }

  Value* matmul(const Contraction& product) {
    const bool isSure = hasSameK(product);
    // A product with a constant matrix would be taken for a layer that has no name.
    if ((product.m.empty() && product.n.empty()) || (!isSure && product.k.size() > 1) ||
        (product.batch.empty() &&
         (shapes_.statics.isStatic(product.left) || shapes_.statics.isStatic(product.right))))
      return nullptr;
    Value* left = arrange(product.left, product.ofLeft, product.batch + product.m + product.k);
    left = merge(merge(left, product.k.size(), -1), product.m.size(), -2);
    Value* right = arrange(product.right, product.ofRight, product.batch + product.k + product.n);
    right = merge(merge(right, product.n.size(), -1), product.k.size(), -2);
    if (!isSure)
      right =
          builder_.script(kWithSameK, {right, builder_.call("aten::size", {left, -1}, c10::IntType::get())});
    Value* result =
        split(builder_.call("aten::matmul", {left, right}), -2, product.m, product.left, product.ofLeft);
    return inResultOrder(split(result, -1, product.n, product.right, product.ofRight), product);
  }

  Builder builder_;
  Shapes& shapes_;
};

// With beta = 0 the first operand is not read, and may hold NaN.
Value* rewriteBaddbmm(Node* node, StaticValues& statics) {
  const auto beta = statics.number(node->input(3));
  if (!beta) return nullptr;
  Builder builder = Builder::before(node);
  const auto scaled = [&](Value* tensor, Value* factor) {
    return statics.number(factor) == 1
               ? tensor
               : markGeneration(builder.call("aten::mul", {tensor, factor}), kMatmulGeneration);
  };
  Value* product = scaled(builder.call("aten::bmm", {node->input(1), node->input(2)}), node->input(4));
  if (*beta == 0) return product;
  return markGeneration(builder.call("aten::add", {product, scaled(node->input(0), node->input(3)), 1}),
                        kMatmulGeneration);
}

}  // namespace

void unifyMatmuls(Graph& graph, StaticValues& statics) {
  std::vector<Node*> nodes = allNodes(graph);
  std::erase_if(nodes, [&](Node* node) {
    return !isAnyOf(node, {"aten::einsum", "aten::baddbmm", "aten::linalg_matmul"}) || isInPlace(node) ||
           statics.isStatic(node->output());
  });
  if (nodes.empty()) return;
  const Aliasing aliasing(graph);
  Shapes shapes(graph, statics, aliasing);
  for (Node* node : nodes) {
    Value* result = nullptr;
    if (is(node, "aten::linalg_matmul")) {
      result = Builder::before(node).call("aten::matmul", {node->input(0), node->input(1)});
    } else if (is(node, "aten::baddbmm")) {
      result = node->inputs().size() == 5 && !argument(node, "out_dtype") ? rewriteBaddbmm(node, statics)
                                                                          : nullptr;
    } else if (const auto product = parseEinsum(node, statics)) {
      result = EinsumRewriter(node, shapes).rewrite(*product);
    }
    if (!result) continue;
    shapes.copy(node->output(), result);
    replaceNode(node, result);
  }
  removeDeadCode(graph);
  privatizeWrites(graph);
}

}  // namespace jitquant
