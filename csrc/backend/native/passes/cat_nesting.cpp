// A dense block joins all that it has made so far before each layer. Each cat then extends the one before it,
// so that placeCatParts can give them all one buffer:
//
//   cat(a, b); cat(a, b, c)      becomes      x = cat(a, b); cat(x, c)
//
// A cat of more parts than the op takes is nested in the same way.
#include "backend/native/passes/passes.h"

namespace jitquant::native {
namespace {

using Parts = std::vector<Value*>;

void setParts(CatOp& cat, const Parts& parts) {
  for (Port& port : cat.parts) port = nullptr;
  cat.parts.clear();
  for (Value* part : parts) cat.parts.emplace_back(&cat, Role::Input) = part;
}

void replacePrefix(Parts& parts, size_t count, const CatOp& prefix) {
  parts.erase(parts.begin() + 1, parts.begin() + static_cast<int64_t>(count));
  parts[0] = prefix.output();
}

}  // namespace

void nestCats(NativeGraph& graph) {
  std::unordered_map<Value*, std::pair<CatOp*, Parts>> latest;  // by the first part
  for (CatOp* cat : graph.ops<CatOp>()) {
    const Parts all(cat->parts.begin(), cat->parts.end());
    Parts parts = all;
    auto& [earlier, prefix] = latest[all[0]];
    if (earlier && prefix.size() < all.size() && std::equal(prefix.begin(), prefix.end(), all.begin()) &&
        earlier->dim == cat->dim && earlier->spatialDims == cat->spatialDims &&
        dominates(earlier->node, cat->node))
      replacePrefix(parts, prefix.size(), *earlier);
    while (std::ssize(parts) > runtime::kMaxCatParts) {
      CatOp& head = graph.insert<CatOp>(cat->node);
      head.spatialDims = cat->spatialDims;
      head.dim = cat->dim;
      head.joinsChannels = cat->joinsChannels;
      setParts(head, {parts.begin(), parts.begin() + runtime::kMaxCatParts});
      replacePrefix(parts, runtime::kMaxCatParts, head);
    }
    setParts(*cat, parts);
    const auto lasts = [&](Value* value) { return graph.isNeverWritten(value); };
    if (cat->hasEmptyEpilogue() && lasts(cat->output()) && std::ranges::all_of(all, lasts))
      earlier = cat, prefix = all;
  }
}

}  // namespace jitquant::native
