#include "transforms/layouts.h"

#include "ir/builder.h"
#include "ops/table.h"
#include "ops/traits.h"

namespace jitquant {
namespace {

// Whether the user hands the tensor itself on towards the caller or into the module's state.
bool handsOut(Node* user) {
  if (user->kind() == prim::Return) return !user->owningBlock()->owningNode();
  if (user->kind() == prim::SetAttr || isAnyOf(user, {"aten::append", "aten::insert", "aten::_set_item"}))
    return true;
  return user->outputs().size() == 1 && !isTensor(user->output()) && !hasRule(user, Rule::Metadata) &&
         !hasRule(user, Rule::Like);
}

}  // namespace

std::vector<Value*> followersOf(Graph& graph, const std::function<bool(Node*)>& sources) {
  std::vector<Value*> reached;
  for (Node* node : allNodes(graph)) {
    if (!node->outputs().empty() && sources(node)) reached.push_back(node->output(0));
  }
  std::unordered_set<Value*> seen(reached.begin(), reached.end());
  for (size_t i = 0; i < reached.size(); ++i) {
    for (const Use& use : reached[i]->uses()) {
      if (hasRule(use.user, Rule::Metadata) || hasTrait(use.user, Trait::ForgetsStrides)) continue;
      Node* user = use.user->kind() == prim::Return ? use.user->owningBlock()->owningNode() : use.user;
      if (!user) continue;
      std::ranges::copy_if(user->outputs(), std::back_inserter(reached),
                           [&](Value* heir) { return seen.insert(heir).second; });
    }
  }
  return reached;
}

void handOutContiguous(Value* value, const Aliasing& aliasing) {
  if (!isTensor(value) || aliasing.isPinned(value) ||
      !(aliasing.isReturned(value) || aliasing.isStored(value)))
    return;
  for (const Use& use : std::vector(value->uses())) {
    if (handsOut(use.user)) use.user->replaceInput(use.offset, Builder::before(use.user).contiguous(value));
  }
}

}  // namespace jitquant
