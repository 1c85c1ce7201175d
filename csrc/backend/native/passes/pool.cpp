// Max and average pools become pool ops. Adaptive pools, and a mean over all spatial dimensions, become
// resize ops.
#include "backend/native/passes/common.h"
#include "ops/table.h"

namespace jitquant::native {
namespace {

using runtime::Resampling;
using Ints = std::vector<int64_t>;

struct FoundPool {
  Resampling mode;
  std::vector<runtime::Window> windows = {};
  Ints outputSizes = {};  // if it is adaptive
  bool dropsSpatialDims = false;
};

// An argument with one number for each dimension. It may be given as one for all, or be left out.
std::optional<Ints> perDimension(Node* node, const char* name, int64_t dims, NativeGraph& graph,
                                 const std::optional<Ints>& usual = {}) {
  Value* value = argument(node, name);
  const auto given = !value ? Ints() : graph.statics.isLate(value) ? std::nullopt : graph.statics.ints(value);
  if (!given || std::ssize(*given) == dims) return given;
  return given->empty()       ? usual
         : given->size() == 1 ? std::optional(Ints(dims, given->front()))
                              : std::nullopt;
}

Match<FoundPool> matchWindows(Node* node, int64_t dims, NativeGraph& graph) {
  const auto size = perDimension(node, "kernel_size", dims, graph),
             stride = perDimension(node, "stride", dims, graph, size),
             padding = perDimension(node, "padding", dims, graph),
             dilation = perDimension(node, "dilation", dims, graph, Ints(dims, 1));
  Value* countsPadding = argument(node, "count_include_pad");
  if (!size || !stride || !padding || !dilation || (countsPadding && !graph.number(countsPadding)))
    return kArgumentsVary;
  runtime::Geometry geometry{.dims = dims};
  for (int64_t d = 0; d < dims; ++d) {
    if (2 * (*padding)[d] > (*size)[d]) return Declined{"its padding is more than half of its window"};
    geometry.windows[runtime::kAxes - dims + d] = {(*size)[d], (*stride)[d], (*dilation)[d], (*padding)[d],
                                                   (*padding)[d]};
  }
  if (!geometry.isValid()) return Declined{"its window is beyond what the kernel takes"};
  return FoundPool{!countsPadding                     ? Resampling::Max
                   : graph.number(countsPadding) == 1 ? Resampling::Average
                                                      : Resampling::AverageInside,
                   {geometry.windows.end() - dims, geometry.windows.end()}};
}

Match<FoundPool> matchMean(Node* node, int64_t dims, NativeGraph& graph) {
  auto reduced = graph.statics.ints(node->input(1));
  const auto keepsDims = graph.number(node->input(2));
  if (!reduced || !keepsDims) return kArgumentsVary;
  // Dimensions that are counted from the front are the spatial ones only with one batch dimension.
  const auto rank = graph.infoOf(node->input(0)).rank;
  if (std::ranges::any_of(*reduced, [](int64_t dim) { return dim >= 0; }) && rank != dims + 2) return {};
  for (int64_t& dim : *reduced) dim -= dim < 0 ? 0 : dims + 2;
  std::ranges::sort(*reduced);
  if (!std::ranges::equal(*reduced, std::views::iota(-dims, int64_t{0}))) return {};
  return FoundPool{Resampling::Adaptive, {}, Ints(dims, 1), *keepsDims == 0};
}

Match<FoundPool> matchPool(Node* node, int64_t dims, NativeGraph& graph) {
  if (!hasFamily(node, Family::Pool)) return matchMean(node, dims, graph);
  if (!argument(node, "output_size")) return matchWindows(node, dims, graph);
  const auto sizes = perDimension(node, "output_size", dims, graph);
  if (!sizes) return kArgumentsVary;
  if (std::ranges::min(*sizes) <= 0) return Declined{"its result is empty"};
  return FoundPool{Resampling::Adaptive, {}, *sizes};
}

}  // namespace

EpilogueOp* raisePool(Node* node, NativeGraph& graph) {
  const Op* row = opOf(node);
  if (!row || (row->family != Family::Pool && row->schema != "aten::mean.dim")) return nullptr;
  // A mean of any other tensor is left for raiseReductions.
  const auto dims = row->family == Family::Pool ? row->spatialDims : graph.imageDimsOf(node->input(0));
  if (!dims || !graph.accept(matchImageOp(node, node->input(0), graph), node, "pool")) return nullptr;
  const auto found = graph.accept(matchPool(node, *dims, graph), node, "pool");
  if (!found) return nullptr;
  if (found->mode != Resampling::Adaptive) {
    PoolOp& pool = graph.insert<PoolOp>(node);
    pool.input = node->input(0);
    pool.spatialDims = *dims;
    pool.mode = found->mode;
    pool.windows = found->windows;
    pool.ceilMode = argument(node, "ceil_mode");
    graph.fuse(node, pool);
    return &pool;
  }
  ResizeOp& resize = insertResize(node, node->input(0), {found->mode, *dims, found->outputSizes}, graph);
  Value* result = resize.output();
  if (found->dropsSpatialDims) result = Builder::before(node).call("aten::flatten", {result, -*dims - 1, -1});
  graph.creditLayer(node, resize);
  graph.replace(node->output(), result);
  return &resize;
}

}  // namespace jitquant::native
