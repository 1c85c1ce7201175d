// Upsampling in any mode becomes a resize op.
#include "backend/native/passes/common.h"
#include "ops/guards.h"

namespace jitquant::native {
namespace {

struct UpsamplingKind {
  int64_t dims;
  runtime::Resampling mode;
  std::optional<runtime::Resampling> alignedMode = {};  // with `align_corners`
};

const UpsamplingKind* upsamplingKindOf(Node* node) {
  using enum runtime::Resampling;
  static const std::map<std::string_view, UpsamplingKind> kKinds{
      {"aten::upsample_nearest1d", {1, Nearest}},
      {"aten::upsample_nearest2d", {2, Nearest}},
      {"aten::upsample_nearest3d", {3, Nearest}},
      {"aten::_upsample_nearest_exact1d", {1, NearestExact}},
      {"aten::_upsample_nearest_exact2d", {2, NearestExact}},
      {"aten::_upsample_nearest_exact3d", {3, NearestExact}},
      {"aten::upsample_linear1d", {1, Linear, LinearAligned}},
      {"aten::upsample_bilinear2d", {2, Linear, LinearAligned}},
      {"aten::upsample_trilinear3d", {3, Linear, LinearAligned}},
      {"aten::upsample_bicubic2d", {2, Cubic, CubicAligned}},
      {"aten::_upsample_bilinear2d_aa", {2, LinearAntialiased}},
      {"aten::_upsample_bicubic2d_aa", {2, CubicAntialiased}}};
  const auto found = kKinds.find(node->kind().toQualString());
  return found == kKinds.end() || argument(node, "out") ? nullptr : &found->second;
}

}  // namespace

bool isUpsampling(Node* node) {
  return upsamplingKindOf(node);
}

Match<FoundUpsampling> matchUpsampling(Node* node, NativeGraph& graph) {
  constexpr double kMaxFactor = 1024;
  const UpsamplingKind& kind = *upsamplingKindOf(node);
  Value *corners = argument(node, "align_corners"), *sizes = node->input(1);
  if (corners && !graph.number(corners)) return kArgumentsVary;
  const auto mode = corners && graph.number(corners) == 1 ? kind.alignedMode : kind.mode;
  if (!mode) return Declined{"it both aligns corners and antialiases"};
  const auto scales = node->inputs().slice(corners ? 3 : 2);
  if (std::ranges::all_of(scales, [&](Value* scale) { return isNone(scale, graph.statics); })) {
    if (sizes->type()->kind() != c10::TypeKind::ListType) return kArgumentsVary;
    return FoundUpsampling{*mode, kind.dims, sizes};
  }
  if (!isNone(sizes, graph.statics)) return Declined{"it has both sizes and scale factors"};
  const auto given = graph.statics.isLate(scales[0]) ? std::nullopt : graph.statics.get(scales[0]);
  if (!given || !given->isDoubleList() || std::ssize(given->toDoubleList()) != kind.dims)
    return kArgumentsVary;
  const std::vector<double> factors = given->toDoubleVector();
  if (!std::ranges::all_of(factors, [](double factor) { return factor > 0 && factor <= kMaxFactor; }))
    return Declined{"its scale factor is out of range"};
  if (std::ranges::all_of(factors, [](double factor) { return factor == std::floor(factor); }))
    return FoundUpsampling{*mode, kind.dims, std::vector<int64_t>(factors.begin(), factors.end()), true};
  // Where a fraction happens to keep or double a size, torch's kernels differ in whether they still use it.
  const auto isAmbiguous = [&](double factor) {
    const bool picks = *mode == runtime::Resampling::Nearest;
    return (factor > 1 && factor < 1.25) || (picks && factor > 2 && factor < 2.25);
  };
  if (std::ranges::any_of(factors, isAmbiguous))
    return Declined{"its scale factor is just above a whole number"};
  return FoundUpsampling{*mode, kind.dims, std::vector<int64_t>(), false, factors};
}

ResizeOp& insertResize(Node* before, Value* image, const FoundUpsampling& found, NativeGraph& graph) {
  ResizeOp& op = graph.insert<ResizeOp>(before);
  Builder builder = Builder::before(op.node);
  op.input = image;
  op.spatialDims = found.spatialDims;
  op.mode = found.mode;
  op.sizes = materialize(found.sizes, builder);
  op.sizesAreFactors = found.sizesAreFactors;
  op.fractionalFactors = found.fractionalFactors;
  return op;
}

EpilogueOp* raiseUpsampling(Node* node, NativeGraph& graph) {
  if (!isUpsampling(node) || !graph.accept(matchImageOp(node, node->input(0), graph), node, "upsampling"))
    return nullptr;
  const auto found = graph.accept(matchUpsampling(node, graph), node, "upsampling");
  if (!found) return nullptr;
  ResizeOp& op = insertResize(node, node->input(0), *found, graph);
  graph.fuse(node, op);
  return &op;
}

}  // namespace jitquant::native
