//   norm(x) * gains + offsets      becomes      norm(x), with those in its affine
//   linear(x * gains)              becomes      linear(norm(x)), where the norm has only an affine
//
// The second form is what SmoothQuant leaves before a layer.
#include "backend/native/passes/common.h"
#include "ir/marks.h"

namespace jitquant::native {
namespace {

// input * gains + offsets, along the last dimension.
struct ChannelScaling {
  Value *input, *gains, *offsets;
  int64_t width;
  NormOp* norm = nullptr;  // the op that it joins, if any
};

std::optional<ChannelScaling> findScaling(Node* node, NativeGraph& graph) {
  const auto of = [&](Value* input, Value* gains, Value* offsets) -> std::optional<ChannelScaling> {
    if (is(gains->node(), "aten::expand_as") && gains->node()->input(1) == input)
      gains = gains->node()->input(0);
    const auto width = graph.vectorWidth(gains);
    if (width <= 1 || (offsets && graph.vectorWidth(offsets) != width) || !graph.shapes.isFloat32(input))
      return std::nullopt;
    return ChannelScaling{input, gains, offsets, *width};
  };
  if (is(node, "aten::addcmul") && graph.number(node->input(3)) == 1)
    return of(node->input(1), node->input(2), node->input(0));
  if (!is(node, "aten::mul") || node->inputs().size() != 2) return std::nullopt;
  const auto first = of(node->input(0), node->input(1), nullptr);
  return first ? first : of(node->input(1), node->input(0), nullptr);
}

bool canJoin(const NormOp& norm, Node* node, NativeGraph& graph) {
  const auto isPartOfScaling = [&](const Use& use) {
    return use.user == node || (is(use.user, "aten::expand_as") && soleUser(use.user->output()) == node);
  };
  return graph.isNeverWritten(norm.output()) && graph.isUnchangedBetween(norm.input, norm.node, node) &&
         std::ranges::all_of(dataUses(norm.output()), isPartOfScaling);
}

Match<ChannelScaling> matchScaling(Node* node, NativeGraph& graph) {
  auto scaling = findScaling(node, graph);
  if (!scaling || graph.needsGradient(node)) return {};
  NormOp* norm = graph.producerOf<NormOp>(scaling->input);
  if (norm && canJoin(*norm, node, graph)) scaling->norm = norm;
  const auto isLinearInput = [&](const Use& use) {
    return graph.opAt<LinearOp>(use.user) && graph.portAt(use)->role() == Role::Input;
  };
  if (!scaling->norm && !std::ranges::all_of(dataUses(node->output()), isLinearInput)) return {};
  if (graph.isLayoutObserved(node->output())) return kLayoutIsObserved;
  const auto affine =
      scaling->norm && norm->norm.affine ? graph.statics.tensor(norm->norm.affine) : std::nullopt;
  if (affine && affine->size(1) != scaling->width) return Declined{"its width is not that of the norm"};
  // A product can also widen a last dimension of one. That is not so after a norm, or in SmoothQuant.
  const auto extents = graph.shapes.extentsOf(scaling->input);
  const bool hasWidth = extents && !extents->empty() && extents->back().number() == scaling->width;
  if (!norm && !hasWidth && !isMarkedChannelScaling(node))
    return Declined{"the width of its input is not known"};
  return *scaling;
}

// The scaling after `affine`, which may be null.
Value* insertComposedAffine(Builder& builder, Value* affine, const ChannelScaling& scaling) {
  Value* gains = builder.reuse(scaling.gains);
  Value* offsets = scaling.offsets ? builder.reuse(scaling.offsets) : nullptr;
  if (!affine) return insertAffine(builder, gains, offsets);
  const auto scaled = [&](int64_t row) {
    return builder.call("aten::mul", {builder.call("aten::select", {affine, 0, row}), gains});
  };
  return insertAffine(builder, scaled(0),
                      offsets ? builder.call("aten::add", {scaled(1), offsets, 1}) : scaled(1));
}

}  // namespace

void fuseChannelScaling(NativeGraph& graph) {
  for (Node* node : allNodes(graph.script)) {
    const auto scaling = graph.accept(matchScaling(node, graph), node, "channel scaling");
    if (!scaling) continue;
    // A new op, as readers of the old one's shape may remain.
    NormOp& op = graph.insert<NormOp>(node);
    NormOp* old = scaling->norm;
    Builder builder = Builder::before(op.node);
    op.input = old ? old->input.get() : scaling->input;
    if (old) {
      op.norm = old->norm;
      op.fusedLayers = std::exchange(old->fusedLayers, {});
    }
    op.norm.affine = insertComposedAffine(builder, op.norm.affine, *scaling);
    graph.fuse(node, op);
  }
}

}  // namespace jitquant::native
