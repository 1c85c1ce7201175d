#include "qdq/layout.h"

#include "ops/table.h"
#include "qdq/pairs.h"

namespace jitquant {
namespace {

bool changesLayout(Node* node) {
  const Op* op = opOf(node);
  if (!op || node->inputs().empty()) return false;
  const bool spatial = op->family == Family::Conv || op->schema == "aten::batch_norm" || op->batchRank > 2;
  return spatial && dequantizedFrom(node->input(0));
}

bool seesLayout(Node* node, const Aliasing& aliasing) {
  if (isAnyOf(node, {"aten::as_strided", "aten::as_strided_", "aten::stride", "aten::view_as_complex"}))
    return true;
  return isAnyOf(node, {"aten::view", "aten::view_as", "aten::reshape", "aten::reshape_as", "aten::flatten",
                        "aten::contiguous"}) &&
         aliasing.isPinned(node->output());
}

// Users that will become kernels must still see the dequantize.
void makeContiguousForFloatUsers(Node* dequantize, const Aliasing& aliasing) {
  Value* value = dequantize->output();
  if (!isTensor(value)) return;
  Value* dense = nullptr;
  for (const Use& use : std::vector(value->uses())) {
    const Op* op = opOf(use.user);
    Node* next = op && use.user->outputs().size() == 1 ? soleUser(use.user->output()) : nullptr;
    if (next && hasRule(next, Rule::Weighted)) next = nullptr;
    if (next && !isQuantize(next) && next->outputs().size() == 1) next = soleUser(next->output());
    if (next && isQuantize(next) && !aliasing.isPinned(value)) continue;
    if (!dense) dense = Builder::after(dequantize).contiguous(value);
    use.user->replaceInput(use.offset, dense);
  }
}

}  // namespace

bool codeSeesLayout(Graph& graph, const Aliasing& aliasing) {
  return std::ranges::any_of(allNodes(graph), [&](Node* node) { return seesLayout(node, aliasing); });
}

void protectViews(Graph& graph, const Aliasing& aliasing) {
  for (Node* node : allNodes(graph)) {
    if (!isAnyOf(node, {"aten::view", "aten::view_as"}) || aliasing.isPinned(node->output())) continue;
    Node* source = node->input(0)->node();
    if (source == graph.param_node() ||
        isAnyOf(source, {"aten::contiguous", "aten::linear", "prim::GetAttr", "prim::Constant"}))
      continue;
    node->replaceInput(0, Builder::before(node).contiguous(node->input(0)));
  }
}

void keepViewsWorking(Graph& graph, const Aliasing& aliasing) {
  const auto nodes = allNodes(graph);
  if (std::ranges::none_of(nodes, changesLayout)) return;
  if (codeSeesLayout(graph, aliasing)) {
    for (Node* node : nodes) {
      if (is(node, "aten::dequantize")) makeContiguousForFloatUsers(node, aliasing);
    }
  }
  protectViews(graph, aliasing);
}

void makeResultsContiguous(Graph& graph) {
  const auto nodes = allNodes(graph);
  if (std::ranges::none_of(nodes, changesLayout)) return;
  const Aliasing aliasing(graph);
  for (Node* node : nodes) {
    if (is(node, "aten::dequantize") &&
        (aliasing.isReturned(node->output()) || aliasing.isStored(node->output()))) {
      makeContiguousForFloatUsers(node, aliasing);
    }
  }
}

}  // namespace jitquant
