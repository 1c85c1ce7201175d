// The fused kernel never holds all the scores, which pays from about 64 by 64 of them. The model's own code
// stays in a branch, for shorter sequences and for whatever the kernel would do slowly or otherwise.
#include "ir/builder.h"
#include "transforms/speed/speed.h"

namespace jitquant {
namespace {

// A score that is filled with this, or less, has no weight after the softmax.
constexpr double kHidingFill = -1e4;

constexpr const char* kFits = R"(
def f(q: Tensor, kt: Tensor, v: Tensor, dim: int) -> bool:
    rank = q.dim()
    return (rank >= 3 and rank <= 4 and kt.dim() == rank and q.size(-2) * kt.size(-1) >= 4096
            and (dim == -1 or dim == rank - 1) and q.numel() > 0
            and kt.size() == q.size()[:-2] + [q.size(-1), kt.size(-1)]
            and v.size() == q.size()[:-2] + [kt.size(-1), q.size(-1)]
            and q.dtype == 6 and kt.dtype == 6 and v.dtype == 6
            and q.stride(-1) == 1 and kt.stride(-2) == 1 and v.stride(-1) == 1)
)";

// A row that is wholly hidden is NaN after a softmax, but 0 in the kernel.
constexpr const char* kBias = R"(
def f(fits: bool, mask: Tensor, hides: bool, q: Tensor, kt: Tensor) -> Tuple[bool, Optional[Tensor]]:
    usable = False
    result: Optional[Tensor] = None
    if fits and mask.dim() <= q.dim() and mask.dtype == (11 if hides else 6):
        sizes = ([1, 1, 1, 1] + mask.size())[-4:]
        whole = ([1] + q.size())[-4:]
        if (sizes[3] == kt.size(-1) and (sizes[2] == 1 or sizes[2] == whole[2])
                and (sizes[1] == 1 or sizes[1] == whole[1]) and (sizes[0] == 1 or sizes[0] == whole[0])):
            bias = mask.reshape(sizes)
            if hides:
                bias = torch.zeros(sizes, dtype=6).masked_fill_(bias, float("-inf"))
            usable = float(bias.amax([3]).min()) > float("-inf")
            result = bias
    return usable, result
)";

constexpr const char* kKernel = R"(
def f(q: Tensor, kt: Tensor, v: Tensor, bias: Optional[Tensor], scale: float) -> Tensor:
    k = kt.transpose(-2, -1)
    if q.dim() == 4:
        result = torch.scaled_dot_product_attention(q, k, v, bias, scale=scale)
    else:
        result = torch.scaled_dot_product_attention(q[None], k[None], v[None], bias, scale=scale)[0]
    return result
)";

// masked_fill replaces a hidden score, where the kernel adds to it, and so lets NaN or Inf in a hidden key
// through.
constexpr const char* kStands = R"(
def f(fits: bool, result: Tensor) -> bool:
    return fits and not bool(result.sum().isnan())
)";

struct Attention {
  std::vector<Node*> steps;  // from the last product back to the first
  std::vector<Node*> scalings;
  Value* dim = nullptr;
  Value* mask = nullptr;
  bool maskHides = false;

  Value* query() const { return steps.back()->input(0); }
  Value* transposedKey() const { return steps.back()->input(1); }
  Value* value() const { return steps.front()->input(1); }
};

bool isProduct(Node* node) {
  return isAnyOf(node, {"aten::matmul", "aten::bmm"}) && node->inputs().size() == 2;
}

class Matcher {
 public:
  Matcher(Node* last, StaticValues& statics) : statics_(statics), found_{{last}, {}}, next_(last->input(0)) {}

  std::optional<Attention> match() {
    while (keepsFloat32(next_->node()) && take()) {
    }
    Node* softmax = next_->node();
    if (!is(softmax, "aten::softmax") || softmax->inputs().size() != 3 || !isFloat32(softmax->input(2)) ||
        !take())
      return std::nullopt;
    found_.dim = softmax->input(1);
    takeMask(next_->node());
    for (Node* node = next_->node(); isScaling(node) && take(); node = next_->node())
      found_.scalings.push_back(node);
    return isProduct(next_->node()) && take() ? std::optional(found_) : std::nullopt;
  }

 private:
  // Steps back over the node that made the next value, unless something else reads that.
  bool take() {
    Node* node = next_->node();
    if (!soleUser(next_) || node->owningBlock() != found_.steps[0]->owningBlock()) return false;
    found_.steps.push_back(node);
    next_ = node->input(0);
    return true;
  }

  bool isFloat32(Value* dtype) {
    return dtype->mustBeNone() || statics_.number(dtype) == static_cast<int>(at::kFloat);
  }

  bool keepsFloat32(Node* node) {
    return is(node, "aten::to") && node->schema().overload_name() == "dtype" && isFloat32(node->input(1));
  }

  bool isScaling(Node* node) {
    if (!isAnyOf(node, {"aten::mul", "aten::mul_", "aten::div", "aten::div_"}) || node->inputs().size() != 2)
      return false;
    const auto number = statics_.number(node->input(1));
    return isTensor(node->input(0)) &&
           (number ? std::isnormal(*number) : node->input(1)->type()->kind() == c10::TypeKind::FloatType);
  }

  void takeMask(Node* node) {
    if (node->inputs().size() != 3 || !isTensor(node->input(1))) return;
    const auto number = statics_.number(node->input(2));
    const bool adds = isAnyOf(node, {"aten::add", "aten::add_"}) && number == 1;
    const bool hides =
        isAnyOf(node, {"aten::masked_fill", "aten::masked_fill_"}) && number && *number <= kHidingFill;
    if (!(adds || hides) || !take()) return;
    found_.mask = node->input(1);
    found_.maskHides = hides;
  }

  StaticValues& statics_;
  Attention found_;
  Value* next_;
};

Value* scaleOf(Builder& builder, const Attention& attention, StaticValues& statics) {
  Value* scale = builder.constant(1.0);
  for (Node* step : attention.scalings) {
    const auto number = statics.number(step->input(1));
    scale = builder.call(isAnyOf(step, {"aten::mul", "aten::mul_"}) ? "aten::mul" : "aten::div",
                         {scale, number ? Operand(*number) : Operand(step->input(1))}, c10::FloatType::get());
  }
  return scale;
}

void fuse(const Attention& attention, bool needsContiguous, StaticValues& statics) {
  Value *query = attention.query(), *key = attention.transposedKey(), *value = attention.value();
  Builder builder = Builder::after(attention.steps.front());
  Value* fits = builder.script(kFits, {query, key, value, attention.dim});
  Value* bias = builder.constant(IValue());
  if (attention.mask) {
    Node* both = builder.script(kBias, {fits, attention.mask, attention.maskHides, query, key})->node();
    std::tie(fits, bias) = std::pair(both->input(0), both->input(1));
  }
  const Builder::Arm kernel = [&](Builder& arm) {
    Value* result = arm.script(kKernel, {query, key, value, bias, scaleOf(arm, attention, statics)});
    return needsContiguous ? arm.contiguous(result) : result;
  };
  const std::vector<Node*> steps(attention.steps.rbegin(), attention.steps.rend());
  if (!attention.maskHides) return builder.bypass(steps, fits, kernel);
  Value* tried = builder.select(fits, kernel, [&](Builder&) { return query; });
  builder.bypass(steps, builder.script(kStands, {fits, tried}), [&](Builder&) { return tried; });
}

}  // namespace

void fuseAttention(Graph& graph, StaticValues& statics, const TakesAnyStrides& kernels) {
  const Aliasing aliasing(graph);
  // The steps move down to the last, so what they read must still be the same there.
  const auto changes = [&](Value* input) {
    return input && (aliasing.isWritten(input) || aliasing.isPinned(input));
  };
  std::vector<std::pair<Attention, bool>> matches;
  std::unordered_set<Node*> taken;
  std::vector<Node*> views;
  for (Node* node : allNodes(graph)) {
    const auto attention = isProduct(node) ? Matcher(node, statics).match() : std::nullopt;
    if (!attention || taken.contains(attention->steps.back()) || changes(attention->query()) ||
        changes(attention->transposedKey()) || changes(attention->mask)) {
      continue;
    }
    const auto found = viewsThatNeedStrides(node->output(), aliasing, kernels);
    if (found) views.insert(views.end(), found->begin(), found->end());
    matches.emplace_back(*attention, !found);
    taken.insert(node);
  }
  for (const auto& [attention, needsContiguous] : matches) fuse(attention, needsContiguous, statics);
  replaceByReshapes(views);
}

}  // namespace jitquant
