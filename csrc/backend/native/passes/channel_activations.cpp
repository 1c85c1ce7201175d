// Two activations have a dimension of channels. They are spelled as pointwise ops, for raisePointwise:
//
//   prelu(x, w)      becomes      _prelu_kernel(x, w.reshape([channels, 1, 1]))
//   glu(x, dim)      becomes      a * sigmoid(b), where a and b are the halves of x
#include "backend/native/graph/channel_views.h"
#include "backend/native/passes/passes.h"

namespace jitquant::native {
namespace {

// The sizes with which the slopes broadcast along dimension 1.
Match<std::vector<int64_t>> matchPrelu(Node* node, NativeGraph& graph) {
  const auto slopes = graph.vectorWidth(node->input(1));
  if (!slopes) return kArgumentsVary;
  if (slopes == 1) return std::vector<int64_t>();
  // A convolution is made to refuse an input without a batch, whose channels PReLU would miss.
  const auto* conv = graph.producerOf<ConvOp>(node->input(0));
  const auto rank = conv && !conv->other ? conv->spatialDims + 2 : graph.infoOf(node->input(0)).rank;
  if (rank < 2) return Declined{"the rank of its input is not known"};
  std::vector<int64_t> sizes(*rank - 1, 1);
  sizes[0] = *slopes;
  return sizes;
}

void spellPrelu(Node* node, NativeGraph& graph) {
  const auto sizes = graph.accept(matchPrelu(node, graph), node, "PReLU");
  if (!sizes) return;
  if (auto* conv = graph.producerOf<ConvOp>(node->input(0)); conv && !conv->other && !sizes->empty())
    conv->geometry.batched = true;
  Builder builder = Builder::before(node);
  Value* result = builder.call("aten::_prelu_kernel",
                               {node->input(0), builder.call("aten::reshape", {node->input(1), *sizes})});
  graph.shapes.copy(node->input(0), result);
  graph.replace(node->output(), result);
}

void spellGlu(Node* node, NativeGraph& graph) {
  Value* input = node->input(0);
  const auto dim = graph.dimFromEnd(input, node->input(1));
  const int64_t size = dim ? channelsOf(input, -*dim - 1, graph) : 0;
  if (size == 0 || size % 2 != 0 || !graph.isNeverWritten(input))
    return graph.noteDeclined(node, "GLU", "the size that it halves is not known, or its input changes");
  Builder builder = Builder::before(node);
  const auto part = [&](int64_t index) {
    Value* slice = builder.call("aten::slice", {input, *dim, index * size / 2, (index + 1) * size / 2, 1});
    graph.noteFloat32(slice);
    return slice;
  };
  Value* values = part(0);
  graph.replace(node->output(),
                builder.call("aten::mul", {values, builder.call("aten::sigmoid", {part(1)})}));
}

}  // namespace

void spellChannelActivations(NativeGraph& graph) {
  for (Node* node : allNodes(graph.script)) {
    if (!isAnyOf(node, {"aten::prelu", "aten::glu"}) || node->inputs().size() != 2 ||
        !graph.isFloat32(node->input(0)) || graph.statics.isStatic(node->output()) ||
        graph.needsGradient(node) || graph.isLayoutObserved(node->output()) ||
        graph.worksOnSmallTensors(node))
      continue;
    is(node, "aten::prelu") ? spellPrelu(node, graph) : spellGlu(node, graph);
  }
}

}  // namespace jitquant::native
