// A concatenation of images along their channels becomes a cat op, whose parts may be uint8.
#include "backend/native/passes/passes.h"
#include "ops/table.h"

namespace jitquant::native {
namespace {

struct FoundCat {
  int64_t spatialDims, dim;
};

Match<FoundCat> matchCat(Node* node, NativeGraph& graph) {
  const Layer* layer = hasFamily(node, Family::Concat) ? graph.layerAt(node) : nullptr;
  if (!layer || !layer->mayBeQuantized) return {};
  Node* list = node->input(0)->node();
  if (list->kind() != prim::ListConstruct) return {};
  const auto parts = list->inputs();
  const auto image =
      std::ranges::find_if(parts, [&](Value* part) { return graph.imageDimsOf(part).has_value(); });
  if (image == parts.end()) return {};
  const int64_t dims = *graph.imageDimsOf(*image);
  const auto dim = graph.number(node->input(1));
  if (!dim) return kArgumentsVary;
  if (dim != 1 && dim != -dims - 1) return Declined{"it does not join channels"};
  if (const Reason reason = guardOf(node, graph.statics)) return Declined{*reason};
  if (std::ssize(parts) > runtime::kMaxCatParts)
    return Declined{c10::str("it has more than ", runtime::kMaxCatParts, " parts")};
  if (!soleUser(list->output())) return Declined{"other code uses its list"};
  if (graph.isLayoutObserved(node->output())) return kLayoutIsObserved;
  for (Value* part : parts) {
    if (!graph.isUnchangedBetween(part, list, node)) return kChangedInPlace;
    // Unlike torch, the kernel does not pass over an empty vector.
    const bool fits = graph.imageDimsOf(part) ? graph.imageDimsOf(part) == dims
                                              : graph.shapes.isFloat32(part) && graph.infoOf(part).rank > 1;
    if (!fits) return Declined{"one part is not known to be a float32 image"};
  }
  return FoundCat{dims, static_cast<int64_t>(*dim)};
}

}  // namespace

EpilogueOp* raiseCat(Node* node, NativeGraph& graph) {
  const auto found = graph.accept(matchCat(node, graph), node, "cat");
  if (!found) return nullptr;
  CatOp& op = graph.insert<CatOp>(node);
  for (Value* part : node->input(0)->node()->inputs()) op.parts.emplace_back(&op, Role::Input) = part;
  op.spatialDims = found->spatialDims;
  op.dim = found->dim;
  graph.fuse(node, op);
  return &op;
}

}  // namespace jitquant::native
