#include "backend/torch/layout.h"

#include "ops/table.h"
#include "ops/traits.h"
#include "ops/upsampling.h"
#include "quant/pairs.h"
#include "transforms/layouts.h"

namespace jitquant {
namespace {

// A contiguous tensor of one channel can still have the strides of an NHWC one.
constexpr const char* kPlainStrides = "def f(x: Tensor):\n    return x.flatten().reshape(x.size())";

bool mayHaveOddStrides(Value* quantized) {
  Node* node = quantized->node();
  if (node->kind() == prim::If) {
    return std::ranges::any_of(
        node->blocks(), [&](Block* arm) { return mayHaveOddStrides(arm->outputs()[quantized->offset()]); });
  }
  if (!hasRule(node, Rule::Exact) || hasFamily(node, Family::Pool) || is(node, "aten::contiguous"))
    return false;
  return hasTrait(node, Trait::RearrangesDims) || std::ranges::any_of(node->inputs(), mayHaveOddStrides);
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

// An NHWC tensor can have any stride in a dimension of size one, and the kernels for pooling and
// upsampling then disagree with themselves about its layout. A 1-D pool adds such a dimension itself.
bool misreadsLayout(Node* op, Value* quantized, at::QEngine engine) {
  const Op& row = *opOf(op);
  if (row.family == Family::Pool && row.spatialDims == 1) {
    Node* origin = qparamsOrigin(quantized);
    if (!origin || !is(origin->input(0)->node(), "aten::linear")) return true;
  }
  if (row.spatialDims > 0) return mayHaveOddStrides(quantized);
  // qnnpack's clamp is wrong on any NHWC tensor.
  return row.family == Family::Clamp && engine == at::QEngine::QNNPACK;
}

bool changesLayout(Node* node) {
  const bool spatial =
      hasFamily(node, Family::Conv) || hasFamily(node, Family::BatchNorm) || hasFamily(node, Family::Pool);
  return spatial && dequantizedFrom(node->input(0));
}

void protectViews(Graph& graph, const Aliasing& aliasing) {
  for (Node* node : allNodes(graph)) {
    const bool isView = hasTrait(node, Trait::NeedsStrides) && !aliasing.isPinned(node->output());
    if (!isView && !mayUpsampleNearestByFraction(node) && !is(node, "aten::pixel_unshuffle")) continue;
    Node* source = node->input(0)->node();
    if (source == graph.param_node() ||
        isAnyOf(source, {"aten::contiguous", "aten::linear", "prim::GetAttr", "prim::Constant"}))
      continue;
    Builder builder = Builder::before(node);
    node->replaceInput(0, is(node, "aten::pixel_unshuffle") ? builder.script(kPlainStrides, {node->input(0)})
                                                            : builder.contiguous(node->input(0)));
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

void makeResultsContiguous(Graph& graph, const std::function<bool(Node*)>& sources) {
  const std::vector<Value*> followers = followersOf(graph, sources);
  if (followers.empty()) return;
  const Aliasing aliasing(graph);
  for (Value* value : followers) {
    if (!isTensor(value) || !(aliasing.isReturned(value) || aliasing.isStored(value))) continue;
    if (is(value->node(), "aten::dequantize")) {
      makeContiguousForFloatUsers(value->node(), aliasing);
    } else {
      handOutContiguous(value, aliasing);
    }
  }
}

}  // namespace jitquant
