// Layer norms and RMS norms over the last dimension become norm ops.
#include "backend/native/passes/common.h"
#include "ops/guards.h"

namespace jitquant::native {
namespace {

struct FoundNorm {
  Value* input;
  runtime::Norm kind;
  double epsilon;
  int64_t width = 0;  // if the op checks it
  Value *gains = nullptr, *offsets = nullptr;
};

Match<FoundNorm> matchNormOp(Node* node, NativeGraph& graph) {
  const auto sizes = graph.statics.ints(node->input(1));
  Value *epsilon = argument(node, "eps"), *gains = node->input(2), *offsets = argument(node, "bias");
  const auto number = epsilon->mustBeNone() ? std::numeric_limits<float>::epsilon() : graph.number(epsilon);
  if (!sizes || !number) return kArgumentsVary;
  if (sizes->size() != 1) return Declined{"it is over more than the last dimension"};
  if (sizes->front() <= 0) return Declined{"its rows are empty"};
  for (Value** vector : {&gains, &offsets}) {
    if (isNone(*vector, graph.statics)) *vector = nullptr;
    if (*vector && graph.vectorWidth(*vector) != sizes->front()) return kArgumentsVary;
  }
  return FoundNorm{node->input(0), is(node, "aten::layer_norm") ? runtime::Norm::Layer : runtime::Norm::Rms,
                   *number,        sizes->front(),
                   gains,          offsets};
}

bool isSquareOf(Node* node, Value* input, NativeGraph& graph) {
  if (node->inputs().empty() || node->input(0) != input) return false;
  return is(node, "aten::square") || (is(node, "aten::pow") && graph.number(node->input(1)) == 2) ||
         (is(node, "aten::mul") && node->input(1) == input);
}

// x * rsqrt(mean(x * x, -1, keepdim=True) + eps), or x / sqrt(...)
Match<FoundNorm> matchRootMeanSquare(Node* node, NativeGraph& graph) {
  if (!isAnyOf(node, {"aten::mul", "aten::div"}) || node->inputs().size() != 2) return {};
  const size_t side = is(node, "aten::mul") && is(node->input(0)->node(), "aten::rsqrt") ? 0 : 1;
  Value* input = node->input(1 - side);
  Node* root = node->input(side)->node();
  if (!is(root, is(node, "aten::mul") ? "aten::rsqrt" : "aten::sqrt")) return {};
  Node* sum = root->input(0)->node();
  if (!is(sum, "aten::add") || sum->inputs().size() != 3 || graph.number(sum->input(2)) != 1) return {};
  Node* mean = sum->input(0)->node();
  const auto epsilon = graph.number(sum->input(1));
  if (!epsilon || !is(mean, "aten::mean") || mean->inputs().size() != 4 ||
      graph.number(mean->input(2)) != 1 || !mean->input(3)->mustBeNone())
    return {};
  const auto dims = graph.statics.ints(mean->input(1));
  const auto extents = graph.shapes.extentsOf(input);
  const bool isLast = dims && dims->size() == 1 &&
                      (dims->front() == -1 || (extents && dims->front() + 1 == std::ssize(*extents)));
  Node* square = mean->input(0)->node();
  if (!isSquareOf(square, input, graph)) return {};
  if (!isLast) return Declined{"it is not known to be over the last dimension"};
  const auto isUnchanged = [&](Node* step) { return graph.isNeverWritten(step->output()); };
  if (!graph.isUnchangedBetween(input, square, node) ||
      !std::ranges::all_of(std::array{square, mean, sum, root}, isUnchanged))
    return kChangedInPlace;
  // Unlike layer_norm, the formula keeps the layout of its input.
  if (graph.isLayoutObserved(node->output())) return kLayoutIsObserved;
  return FoundNorm{input, runtime::Norm::Rms, *epsilon};
}

Match<FoundNorm> matchNorm(Node* node, NativeGraph& graph) {
  Match<FoundNorm> match = isAnyOf(node, {"aten::layer_norm", "aten::rms_norm"})
                               ? matchNormOp(node, graph)
                               : matchRootMeanSquare(node, graph);
  if (!match.found) return match;
  if (graph.statics.isStatic(match.found->input) || graph.needsGradient(node)) return {};
  if (!graph.isFloat32(match.found->input)) return kMayNotBeFloat32;
  return match;
}

}  // namespace

void raiseNorms(NativeGraph& graph) {
  for (Node* node : allNodes(graph.script)) {
    const auto found = graph.accept(matchNorm(node, graph), node, "norm");
    if (!found) continue;
    NormOp& op = graph.insert<NormOp>(node);
    op.input = found->input;
    op.norm.kind = found->kind;
    op.norm.eps = found->epsilon;
    if (found->width > 0) {
      // Without gains, nothing would check the input's width.
      Builder builder = Builder::before(op.node);
      op.norm.affine = insertAffine(
          builder, found->gains ? found->gains : builder.constant(at::ones({found->width})), found->offsets);
    }
    graph.shapes.copy(op.input, op.output());
    graph.fuse(node, op);
  }
}

}  // namespace jitquant::native
