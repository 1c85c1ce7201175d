#include "ir/builder.h"
#include "transforms/speed/speed.h"

namespace jitquant {
namespace {

constexpr size_t kMask = 3;

constexpr const char* kSimplify = R"(
def f(mask: Optional[Tensor]) -> Optional[Tensor]:
    result = mask
    if mask is not None:
        if mask.dtype == 11:
            if bool(mask.all()):
                result = None
            else:
                result = torch.full(mask.size(), float("-inf"), dtype=6).masked_fill_(mask, 0.0)
        elif mask.dtype == 6 and not bool(mask.any()):
            result = None
    return result
)";

constexpr const char* kChoose = R"(
def f(query: Tensor, simple: Optional[Tensor], mask: Optional[Tensor]) -> Optional[Tensor]:
    return simple if query.dtype == 6 else mask
)";

}  // namespace

void simplifySharedMasks(Graph& graph, StaticValues& statics) {
  const Aliasing aliasing(graph);
  std::vector<Node*> readers;
  std::unordered_map<Value*, std::vector<Node*>> byMask;
  for (Node* node : allNodes(graph)) {
    if (!is(node, "aten::scaled_dot_product_attention")) continue;
    Value* mask = node->input(kMask);
    if (mask->mustBeNone() || aliasing.isPinned(mask) || statics.number(argument(node, "is_causal")) != 0)
      continue;
    readers.push_back(node);
    byMask[mask].push_back(node);
  }
  std::unordered_map<Value*, Value*> simplified;
  for (Node* node : readers) {
    Value* mask = node->input(kMask);
    Value*& simple = simplified[mask];
    Builder builder = Builder::before(node);
    if (!simple || !dominates(simple->node(), node)) {
      if (std::ranges::none_of(byMask[mask], [&](Node* other) { return dominates(node, other); })) continue;
      simple = builder.script(kSimplify, {mask});
    }
    node->replaceInput(kMask, builder.script(kChoose, {node->input(0), simple, mask}));
  }
}

}  // namespace jitquant
