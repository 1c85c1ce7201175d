#include "tune/strides.h"

#include "ops/table.h"

namespace jitquant {
namespace {

constexpr size_t kMostVisited = 64;

// The layout of the result does not depend on that of the input.
bool forgetsStrides(const Use& use) {
  if (is(use.user, "aten::scaled_dot_product_attention")) return use.offset > 0;
  return hasRule(use.user, Rule::Metadata) ||
         isAnyOf(use.user, {"aten::contiguous", "aten::linear", "quantized::linear_dynamic", "aten::matmul",
                            "aten::bmm", "aten::layer_norm", "prim::dtype", "prim::device"});
}

bool passesStridesOn(Node* node) {
  if (is(node, "aten::view")) return !node->schema().overload_name().starts_with("dtype");
  return isAnyOf(
      node, {"aten::reshape", "aten::flatten", "aten::unflatten", "aten::transpose", "aten::permute",
             "aten::unsqueeze", "aten::squeeze", "aten::slice", "aten::narrow", "aten::select",
             "aten::expand", "aten::mul", "aten::div", "aten::add", "aten::sub", "aten::neg", "aten::cat",
             "prim::ListConstruct", "aten::scaled_dot_product_attention"});
}

}  // namespace

std::optional<std::vector<Node*>> viewsThatNeedStrides(Value* value, const Aliasing& aliasing) {
  std::vector<Value*> reached{value};
  std::vector<Node*> views;
  for (size_t i = 0; i < reached.size(); ++i) {
    if (i == kMostVisited || aliasing.isPinned(reached[i]) || aliasing.isWritten(reached[i]))
      return std::nullopt;
    for (const Use& use : reached[i]->uses()) {
      if (forgetsStrides(use)) continue;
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
