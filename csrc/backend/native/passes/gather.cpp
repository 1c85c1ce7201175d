// A gather along the last dimension becomes an op. If it picks from a product, as relative positions do, only
// the columns that its index spans are computed:
//
//   gather(q @ table, -1, index)      becomes      gather(q @ table[..., first:end], -1, index - first)
#include "backend/native/passes/common.h"

namespace jitquant::native {
namespace {

// An index that is out of range stays so.
constexpr const char* kIndexRange = R"(
def f(index: Tensor) -> List[int]:
    first, end = 0, 0
    if index.numel() > 0:
        low, high = index.aminmax()
        first, end = max(int(low), 0), max(int(high) + 1, 0)
    return [first, end]
)";

Match<bool> matchGather(Node* node, NativeGraph& graph) {
  if (!is(node, "aten::gather") || node->inputs().size() != 4 || graph.statics.isStatic(node->output()) ||
      graph.worksOnSmallTensors(node) || graph.needsGradient(node) || !graph.isFloat32(node->input(0)) ||
      graph.dimFromEnd(node->input(0), node->input(1)) != -1 || !isMatrix(node->input(0), graph))
    return {};
  if (graph.isLayoutObserved(node->output())) return kLayoutIsObserved;
  return true;
}

// The list of kIndexRange for each index, as all layers may use the same.
using IndexRanges = std::unordered_map<Value*, Node*>;

void narrowProduct(GatherOp& gather, IndexRanges& ranges, NativeGraph& graph) {
  auto* product = graph.producerOf<MatmulOp>(gather.input);
  const auto lasts = [&](Value* operand) { return graph.isNeverWritten(operand); };
  if (!product || !product->hasEmptyEpilogue() || !soleUser(product->output()) ||
      product->node->owningBlock() != gather.node->owningBlock() ||
      !std::ranges::all_of(product->node->inputs(), lasts))
    return;
  product->node->moveBefore(gather.node);
  Builder builder = Builder::before(product->node);
  Value* index = gather.index;
  if (is(index->node(), "aten::expand") && lasts(index)) index = index->node()->input(0);
  Node*& range = ranges[index];
  if (!range || !lasts(index) || !dominates(range, product->node))
    range = builder.script(kIndexRange, {index})->node();
  product->matrix =
      builder.call("aten::slice", {product->matrix.get(), -1, range->input(0), range->input(1), 1});
  gather.first = range->input(0);
}

}  // namespace

void raiseGathers(NativeGraph& graph) {
  IndexRanges ranges;
  for (Node* node : allNodes(graph.script)) {
    if (!graph.accept(matchGather(node, graph), node, "gather")) continue;
    GatherOp& op = graph.insert<GatherOp>(node);
    op.input = node->input(0);
    op.index = node->input(2);
    op.first = Builder::before(op.node).constant(0);
    graph.fuse(node, op);
    narrowProduct(op, ranges, graph);
  }
}

}  // namespace jitquant::native
