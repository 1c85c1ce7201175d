#include "backend/native/native_graph.h"

#include "ops/traits.h"

namespace jitquant {

NativeGraph::NativeGraph(Graph& graph, const std::vector<PlacedOp>& placed, StaticValues& statics)
    : graph(graph),
      statics(statics),
      aliasing(graph),
      shapes(graph, statics, aliasing),
      seesLayout(codeSeesLayout(graph, aliasing)) {
  for (const PlacedOp& op : placed) records.emplace(op.node, &op);
}

void NativeGraph::replace(Value* old, Value* value) {
  shapes.copy(old, value);
  aliasing.inherit(old, value);
  old->replaceAllUsesWith(value);
  if (!old->node()->hasUses()) remove(old->node());
}

void NativeGraph::remove(Node* node) {
  records.erase(node);
  node->destroy();
}

bool NativeGraph::staysUntil(Value* value, Node* earlier, Node* reader) const {
  if (aliasing.isPinned(value)) return false;
  if (!aliasing.isWritten(value)) return true;
  if (earlier->owningBlock() != reader->owningBlock()) return false;
  for (Node* node = earlier->next(); node != reader; node = node->next()) {
    if (isInPlace(node) || !node->blocks().empty()) return false;
  }
  return true;
}

std::optional<int64_t> NativeGraph::vectorWidth(Value* value) const {
  const auto known = statics.isLate(value) ? std::nullopt : statics.tensor(value);
  const bool isVector =
      known && known->dim() == 1 && known->scalar_type() == at::kFloat && known->layout() == at::kStrided;
  return isVector ? std::optional(known->size(0)) : std::nullopt;
}

void NativeGraph::noteTakenIn(Node* node, Node* call) {
  if (const auto found = records.find(node); found != records.end())
    takenIn.emplace(call, found->second->layer);
}

void NativeGraph::passTakenIn(Node* from, Node* to) {
  while (auto entry = takenIn.extract(from)) takenIn.emplace(to, entry.mapped());
}

void NativeGraph::removeDeadCode() {
  jitquant::removeDeadCode(graph);
  const std::vector<Node*> nodes = allNodes(graph);
  const std::unordered_set<Node*> alive(nodes.begin(), nodes.end());
  const auto isDead = [&](const auto& entry) { return !alive.contains(entry.first); };
  for (const auto& entry : records) {
    if (isDead(entry) && !entry.second->layer->has(Precision::Float))
      entry.second->layer->decline("nothing reads its result");
  }
  std::erase_if(records, isDead);
  std::erase_if(outputRanges, isDead);
  std::erase_if(takenIn, isDead);
}

void NativeGraph::protectViews() {
  for (Node* node : allNodes(graph)) {
    if (!hasTrait(node, Trait::NeedsStrides) || aliasing.isPinned(node->output())) continue;
    if (is(node, "aten::view_as")) {
      changeKind(node, "aten::reshape_as");
    } else if (!node->schema().overload_name().starts_with("dtype")) {
      changeKind(node, "aten::reshape");
    } else {
      node->replaceInput(0, Builder::before(node).contiguous(node->input(0)));
    }
  }
}

}  // namespace jitquant
