// A concatenation of images along their channels becomes a cat op, whose parts may be uint8.
#include "backend/native/graph/channel_views.h"
#include "backend/native/passes/passes.h"
#include "ops/table.h"

namespace jitquant::native {
namespace {

struct FoundCat {
  int64_t spatialDims, dim;
  bool joinsChannels;
};

std::optional<int64_t> dimsAfterChannels(Value* part, NativeGraph& graph) {
  const auto view = channelViewOf(part, graph);
  return view && view->dimsAfter > 0 && view->dimsAfter <= runtime::kAxes ? std::optional(view->dimsAfter)
                                                                          : std::nullopt;
}

Match<FoundCat> matchCat(Node* node, NativeGraph& graph) {
  const Layer* layer = hasFamily(node, Family::Concat) ? graph.layerAt(node) : nullptr;
  if (!layer || !layer->mayBeQuantized) return {};
  Node* list = node->input(0)->node();
  if (list->kind() != prim::ListConstruct) return {};
  const auto parts = list->inputs();
  const auto image =
      std::ranges::find_if(parts, [&](Value* part) { return dimsAfterChannels(part, graph).has_value(); });
  if (image == parts.end()) return {};
  const int64_t dims = *dimsAfterChannels(*image, graph);
  const auto dim = graph.number(node->input(1));
  if (!dim) return kArgumentsVary;
  if (dim != 1 && dim != -dims - 1) return {};
  if (const Reason reason = guardOf(node, graph.statics)) return Declined{*reason};
  if (!soleUser(list->output())) return Declined{"other code uses its list"};
  if (graph.isLayoutObserved(node->output())) return kLayoutIsObserved;
  for (Value* part : parts) {
    if (!graph.isUnchangedBetween(part, list, node)) return kChangedInPlace;
    // Unlike torch, the kernel does not pass over an empty vector.
    const bool fits = dimsAfterChannels(part, graph) ? dimsAfterChannels(part, graph) == dims
                                                     : graph.isFloat32(part) && graph.infoOf(part).rank > 1;
    if (!fits) return Declined{"one part is not known to be a float32 image"};
  }
  const auto hasOtherRank = [&](Value* part) {
    return graph.infoOf(part).rank.value_or(dims + 2) != dims + 2;
  };
  if (dim == 1 && std::ranges::any_of(parts, hasOtherRank)) return {};
  const bool hasBatch =
      std::ranges::any_of(parts, [&](Value* part) { return graph.infoOf(part).rank.has_value(); });
  return FoundCat{dims, static_cast<int64_t>(*dim), dim != 1 || hasBatch};
}

// The parts, where all the pieces of one split, in their order, count as the tensor that was split.
std::vector<Value*> mergeSplits(c10::ArrayRef<Value*> parts, int64_t dims, NativeGraph& graph) {
  std::vector<Value*> merged;
  while (!parts.empty()) {
    Node* unpack = parts[0]->node();
    const auto pieces = unpack->outputs();
    const auto view = unpack->kind() == prim::ListUnpack ? channelViewOf(parts[0], graph) : std::nullopt;
    Value* whole = view && view->count > 0 ? unpack->input()->node()->input(0) : nullptr;
    const bool isWhole = whole && pieces.size() <= parts.size() && parts.slice(0, pieces.size()) == pieces &&
                         graph.isNeverWritten(whole) && channelsOf(whole, dims, graph) > view->count;
    merged.push_back(isWhole ? whole : parts[0]);
    parts = parts.slice(isWhole ? pieces.size() : 1);
  }
  return merged;
}

}  // namespace

EpilogueOp* raiseCat(Node* node, NativeGraph& graph) {
  const auto found = graph.accept(matchCat(node, graph), node, "cat");
  if (!found) return nullptr;
  CatOp& op = graph.insert<CatOp>(node);
  const auto parts = node->input(0)->node()->inputs();
  for (Value* part : found->joinsChannels ? mergeSplits(parts, found->spatialDims, graph) : parts.vec())
    op.parts.emplace_back(&op, Role::Input) = part;
  op.spatialDims = found->spatialDims;
  op.dim = found->dim;
  op.joinsChannels = found->joinsChannels;
  graph.fuse(node, op);
  return &op;
}

}  // namespace jitquant::native
