//   conv(pad(x, [0, 1, 0, 1]))      becomes      conv(x), with more padding after each axis
#include "backend/native/passes/passes.h"
#include "ops/table.h"

namespace jitquant::native {
namespace {

Match<runtime::Geometry> matchPadding(const ConvOp& conv, NativeGraph& graph) {
  Node* pad = conv.input->node();
  if (!hasFamily(pad, Family::Pad)) return {};
  if (guardOf(pad, graph.statics)) return Declined{"a convolution pads only with zeros"};
  const auto amounts = graph.statics.isLate(pad->input(1)) ? std::nullopt : graph.statics.ints(pad->input(1));
  if (!amounts) return kArgumentsVary;
  runtime::Geometry geometry = conv.geometry;
  if (geometry.transposed) return Declined{"the convolution is transposed"};
  if (amounts->size() % 2 != 0 || std::ssize(*amounts) > 2 * geometry.dims)
    return Declined{"it pads more than the spatial dimensions"};
  if (std::ranges::any_of(*amounts, [](int64_t amount) { return amount < 0; })) return Declined{"it crops"};
  if (!graph.isUnchangedBetween(pad->input(0), pad, conv.node) ||
      !graph.isUnchangedBetween(pad->output(), pad, conv.node))
    return kChangedInPlace;
  for (size_t i = 0; i < amounts->size(); ++i) {
    runtime::Window& window = geometry.windows[runtime::kAxes - 1 - i / 2];
    (i % 2 ? window.after : window.before) += (*amounts)[i];
  }
  if (!geometry.isValid()) return Declined{"it is wider than the kernel takes"};
  return geometry;
}

}  // namespace

void fusePadding(NativeGraph& graph) {
  for (ConvOp* conv : graph.ops<ConvOp>()) {
    const auto geometry = graph.accept(matchPadding(*conv, graph), conv->node, "padding");
    if (!geometry) continue;
    conv->geometry = *geometry;
    conv->input = conv->input->node()->input(0);
  }
}

}  // namespace jitquant::native
