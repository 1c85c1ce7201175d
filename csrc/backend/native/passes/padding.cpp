//   conv(pad(x, [0, 1, 0, 1]))      becomes      conv(x), with more padding after each axis
//
// Reflected, replicated and circular padding becomes the mode in which the convolution reads past its input.
#include "backend/native/passes/passes.h"
#include "ops/table.h"

namespace jitquant::native {
namespace {

using runtime::PaddingMode;

struct FoundPadding {
  runtime::Geometry geometry;
  PaddingMode mode;
};

Match<PaddingMode> matchPaddingMode(Node* pad, NativeGraph& graph) {
  const std::string_view kind = pad->kind().toQualString();
  if (kind.starts_with("aten::reflection_pad") && pad->inputs().size() == 2) return PaddingMode::Reflect;
  if (kind.starts_with("aten::replication_pad") && pad->inputs().size() == 2) return PaddingMode::Replicate;
  if (!hasFamily(pad, Family::Pad)) return {};
  if (!guardOf(pad, graph.statics)) return PaddingMode::Zeros;
  static const std::map<std::string, PaddingMode> kModes{{"reflect", PaddingMode::Reflect},
                                                         {"replicate", PaddingMode::Replicate},
                                                         {"circular", PaddingMode::Circular}};
  const auto name =
      argument(pad, "mode") ? torch::jit::constant_as<std::string>(argument(pad, "mode")) : std::nullopt;
  if (!name || !kModes.contains(*name)) return Declined{"its fill value is not zero"};
  return kModes.at(*name);
}

Match<FoundPadding> matchPadding(const ConvOp& conv, NativeGraph& graph) {
  Node* pad = conv.input->node();
  const Match<PaddingMode> mode = matchPaddingMode(pad, graph);
  if (!mode.found) return mode.reason ? Declined{*mode.reason} : Match<FoundPadding>();
  const auto amounts = graph.statics.isLate(pad->input(1)) ? std::nullopt : graph.statics.ints(pad->input(1));
  if (!amounts) return kArgumentsVary;
  runtime::Geometry geometry = conv.geometry;
  if (geometry.transposed) return Declined{"the convolution is transposed"};
  const auto pads = [](const runtime::Window& window) { return window.before > 0 || window.after > 0; };
  if (mode.found != PaddingMode::Zeros && std::ranges::any_of(geometry.windows, pads))
    return Declined{"the convolution pads with zeros too"};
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
  return FoundPadding{geometry, *mode.found};
}

}  // namespace

void fusePadding(NativeGraph& graph) {
  for (ConvOp* conv : graph.ops<ConvOp>()) {
    const auto found = graph.accept(matchPadding(*conv, graph), conv->node, "padding");
    if (!found) continue;
    conv->geometry = found->geometry;
    conv->paddingMode = found->mode;
    conv->input = conv->input->node()->input(0);
  }
}

}  // namespace jitquant::native
