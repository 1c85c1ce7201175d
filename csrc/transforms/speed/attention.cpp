// The fused kernel never holds all the scores, which pays from about 64 by 64 of them. The model's own code
// stays in a branch, for shorter sequences and for whatever the kernel would do slowly or otherwise.
#include "ir/builder.h"
#include "transforms/speed/attention_pattern.h"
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

void fuse(const AttentionPattern& attention, bool needsContiguous, StaticValues& statics) {
  Value *query = attention.query(), *key = attention.transposedKey(), *value = attention.value();
  Builder builder = Builder::after(attention.steps.front());
  Value* fits = builder.script(kFits, {query, key, value, attention.softmax->input(1)});
  Value* bias = builder.constant(IValue());
  if (attention.mask) {
    Node* both =
        builder.script(kBias, {fits, attention.mask, attention.fill.has_value(), query, key})->node();
    std::tie(fits, bias) = std::pair(both->input(0), both->input(1));
  }
  const Builder::Arm kernel = [&](Builder& arm) {
    Value* result =
        arm.script(kKernel, {query, key, value, bias, insertScale(arm, attention.scalings, statics)});
    return needsContiguous ? arm.contiguous(result) : result;
  };
  const std::vector<Node*> steps(attention.steps.rbegin(), attention.steps.rend());
  if (!attention.fill) return builder.bypass(steps, fits, kernel);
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
  std::vector<std::pair<AttentionPattern, bool>> matches;
  std::unordered_set<Node*> taken;
  std::vector<Node*> views;
  for (Node* node : allNodes(graph)) {
    const auto attention = matchAttention(node, statics);
    if (!attention || attention->obstacle || !attention->biases.empty() ||
        (attention->fill && !(*attention->fill <= kHidingFill)) || taken.contains(attention->steps.back()) ||
        changes(attention->query()) || changes(attention->transposedKey()) || changes(attention->mask)) {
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
