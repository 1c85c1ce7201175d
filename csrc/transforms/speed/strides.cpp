#include "transforms/speed/strides.h"

#include "ops/table.h"
#include "ops/traits.h"

namespace jitquant {
namespace {

constexpr size_t kMaxVisited = 64;

// The layout of the result does not depend on that of the input.
bool forgetsStrides(const Use& use) {
  if (is(use.user, "aten::scaled_dot_product_attention")) return use.offset > 0;
  return hasRule(use.user, Rule::Metadata) || hasTrait(use.user, Trait::ForgetsStrides);
}

bool passesStridesOn(Node* node) {
  const bool reinterprets = is(node, "aten::view") && node->schema().overload_name().starts_with("dtype");
  return hasTrait(node, Trait::PassesStrides) && !reinterprets;
}

}  // namespace

std::optional<std::vector<Node*>> viewsThatNeedStrides(Value* value, const Aliasing& aliasing,
                                                       const TakesAnyStrides& kernels) {
  std::vector<Value*> reached{value};
  std::vector<Node*> views;
  for (size_t i = 0; i < reached.size(); ++i) {
    if (i == kMaxVisited || aliasing.isPinned(reached[i]) || aliasing.isWritten(reached[i]))
      return std::nullopt;
    for (const Use& use : reached[i]->uses()) {
      if (forgetsStrides(use) || (kernels && kernels(use.user))) continue;
      Value* heir = passesStridesOn(use.user) ? use.user->output() : branchOutputOf(use);
      if (!heir) return std::nullopt;
      if (std::ranges::count(reached, heir) > 0) continue;
      reached.push_back(heir);
      if (is(use.user, "aten::view")) views.push_back(use.user);
    }
  }
  return views;
}

void replaceByReshapes(std::vector<Node*> views) {
  std::unordered_set<Node*> seen;
  std::erase_if(views, [&](Node* view) { return !seen.insert(view).second; });
  for (Node* view : views) changeKind(view, "aten::reshape");
}

}  // namespace jitquant
