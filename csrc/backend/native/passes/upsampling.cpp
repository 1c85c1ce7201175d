// Nearest and linear upsampling become resize ops.
#include "backend/native/passes/common.h"
#include "ops/guards.h"
#include "ops/table.h"

namespace jitquant::native {

Match<FoundUpsampling> matchUpsampling(Node* node, NativeGraph& graph) {
  using enum runtime::Resampling;
  constexpr double kMaxFactor = 1024;
  if (opOf(node)->spatialDims != graph.imageDimsOf(node->input(0)))
    return Declined{"it has other spatial dimensions than its input"};
  Value *corners = argument(node, "align_corners"), *sizes = node->input(1);
  if (corners && !graph.number(corners)) return kArgumentsVary;
  const runtime::Resampling mode = !corners ? Nearest : graph.number(corners) == 1 ? LinearAligned : Linear;
  const auto scales = node->inputs().slice(corners ? 3 : 2);
  if (std::ranges::all_of(scales, [&](Value* scale) { return isNone(scale, graph.statics); })) {
    if (sizes->type()->kind() != c10::TypeKind::ListType) return kArgumentsVary;
    return FoundUpsampling{mode, sizes, false};
  }
  if (!isNone(sizes, graph.statics)) return Declined{"it has both sizes and scale factors"};
  const auto given = graph.statics.isLate(scales[0]) ? std::nullopt : graph.statics.get(scales[0]);
  if (!given || !given->isDoubleList()) return kArgumentsVary;
  std::vector<int64_t> factors;
  for (const double factor : given->toDoubleVector()) {
    // With a fraction, torch picks its pixels by rules that differ among its own kernels.
    if (!(factor >= 1 && factor <= kMaxFactor) || factor != std::floor(factor))
      return Declined{"its scale factor is not a whole number up to 1024"};
    factors.push_back(static_cast<int64_t>(factor));
  }
  return FoundUpsampling{mode, factors, true};
}

ResizeOp& insertResize(Node* before, Value* image, const FoundUpsampling& found, NativeGraph& graph) {
  ResizeOp& op = graph.insert<ResizeOp>(before);
  op.input = image;
  op.spatialDims = *graph.imageDimsOf(image);
  op.mode = found.mode;
  Builder builder = Builder::before(op.node);
  op.sizes = materialize(found.sizes, builder);
  op.sizesAreFactors = found.sizesAreFactors;
  return op;
}

EpilogueOp* raiseUpsampling(Node* node, NativeGraph& graph) {
  if (!hasFamily(node, Family::Upsample) || !graph.accept(matchImageInput(node, graph), node, "upsampling"))
    return nullptr;
  const auto found = graph.accept(matchUpsampling(node, graph), node, "upsampling");
  if (!found) return nullptr;
  ResizeOp& op = insertResize(node, node->input(0), *found, graph);
  graph.fuse(node, op);
  return &op;
}

}  // namespace jitquant::native
