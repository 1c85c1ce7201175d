// Batched matmuls, softmax and reductions become ops wherever they stand.
#include "backend/native/passes/common.h"

namespace jitquant::native {
namespace {

bool isFloat32Dtype(Value* dtype, NativeGraph& graph) {
  return !dtype || dtype->mustBeNone() || graph.number(dtype) == static_cast<int>(at::kFloat);
}

// What all of them need.
template <typename Found>
Match<Found> checked(Found found, Node* node, NativeGraph& graph) {
  if (graph.statics.isStatic(node->output()) || graph.worksOnSmallTensors(node) || graph.needsGradient(node))
    return {};
  if (!graph.isFloat32(node->input(0)) || !isFloat32Dtype(argument(node, "dtype"), graph)) return {};
  if (graph.isLayoutObserved(node->output())) return kLayoutIsObserved;
  return found;
}

Match<bool> matchMatmul(Node* node, NativeGraph& graph) {
  if (!isAnyOf(node, {"aten::matmul", "aten::bmm"}) || node->inputs().size() != 2) return {};
  // matmul treats a vector otherwise.
  if (is(node, "aten::matmul") && !(isMatrix(node->input(0), graph) && isMatrix(node->input(1), graph)))
    return Declined{"the ranks of its operands are not known"};
  return checked(true, node, graph);
}

Match<int64_t> matchSoftmax(Node* node, NativeGraph& graph) {
  if (!isAnyOf(node, {"aten::softmax", "aten::log_softmax"}) || node->inputs().size() != 3) return {};
  const auto dim = graph.number(node->input(1));
  return dim ? checked(static_cast<int64_t>(*dim), node, graph) : kArgumentsVary;
}

struct FoundReduction {
  runtime::Reduction mode;
  std::vector<int64_t> dims;
  bool keepsDims;
};

Match<FoundReduction> matchReduction(Node* node, NativeGraph& graph) {
  using enum runtime::Reduction;
  static const std::map<Symbol, runtime::Reduction> kModes{
      {aten::sum, Sum}, {aten::mean, Mean}, {aten::amax, Max}, {aten::amin, Min}};
  if (!kModes.contains(node->kind()) || !argument(node, "keepdim") || argument(node, "out")) return {};
  const auto dims = graph.statics.isLate(node->input(1)) ? std::nullopt : graph.statics.ints(node->input(1));
  const auto keepsDims = graph.number(argument(node, "keepdim"));
  if (!dims || !keepsDims) return {};
  return checked(FoundReduction{kModes.at(node->kind()), *dims, keepsDims != 0}, node, graph);
}

}  // namespace

void raiseMatmuls(NativeGraph& graph) {
  for (Node* node : allNodes(graph.script)) {
    if (!graph.accept(matchMatmul(node, graph), node, "matmul")) continue;
    MatmulOp& op = graph.insert<MatmulOp>(node);
    op.input = node->input(0);
    op.matrix = node->input(1);
    graph.fuse(node, op);
  }
}

void raiseReductions(NativeGraph& graph) {
  for (Node* node : allNodes(graph.script)) {
    if (const auto dim = graph.accept(matchSoftmax(node, graph), node, "softmax")) {
      SoftmaxOp& op = graph.insert<SoftmaxOp>(node);
      op.input = node->input(0);
      op.dim = *dim;
      op.takesLog = is(node, "aten::log_softmax");
      graph.fuse(node, op);
    } else if (const auto found = graph.accept(matchReduction(node, graph), node, "reduction")) {
      ReduceOp& op = graph.insert<ReduceOp>(node);
      op.input = node->input(0);
      op.mode = found->mode;
      op.dims = found->dims;
      op.keepsDims = found->keepsDims;
      graph.fuse(node, op);
    }
  }
}

}  // namespace jitquant::native
