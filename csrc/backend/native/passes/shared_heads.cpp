// Grouped-query attention: the kernel reads each key and value head for several query heads, so the model's
// copies of them go.
#include "backend/native/graph/key_views.h"
#include "backend/native/passes/passes.h"

namespace jitquant::native {
namespace {

// From the last tensor in which the heads are not yet repeated.
std::optional<KeyView> unrepeated(Value* operand, NativeGraph& graph) {
  const std::vector<Value*> chain = viewChainOf(operand, graph);
  for (size_t length = 2; length <= chain.size(); ++length) {
    const auto view = keyViewOf(std::span(chain).first(length), graph);
    if (view && view->repeats != 1) return view;
  }
  return std::nullopt;
}

// A repeated tensor would still be made if its length were read.
void readSizesFromSource(Value* operand, Value* source, NativeGraph& graph) {
  std::vector<Value*> chain = viewChainOf(operand, graph);
  chain.erase(std::ranges::find(chain, source) + 1, chain.end());
  for (size_t first = 0; first + 1 < chain.size(); ++first) {
    const auto view = keyViewOf(std::span(chain).subspan(first), graph);
    if (!view || view->headWidth != 0 || view->mergesHeads) continue;
    const int64_t rank = view->order.empty() ? *graph.infoOf(source).rank : std::ssize(view->order);
    for (const Use& use : std::vector(chain[first]->uses())) {
      Node* read = use.user;
      const auto given =
          is(read, "aten::size") && read->inputs().size() == 2 ? graph.number(read->input(1)) : std::nullopt;
      const auto dim = static_cast<int64_t>(!given ? -1 : *given < 0 ? *given + rank : *given);
      if (dim < 0 || dim >= rank || dim == rank - 3 || (!view->order.empty() && view->order[dim] < 0))
        continue;
      read->replaceInput(0, source);
      read->replaceInput(1, Builder::before(read).constant(view->order.empty() ? dim : view->order[dim]));
    }
  }
}

// All of the view but its repeats.
Value* insertView(const KeyView& view, Builder& builder) {
  if (view.mergesHeads) return builder.call("aten::flatten", {view.source, 0, 1});
  Value* value = view.source;
  if (view.headWidth != 0)
    value = builder.call("aten::unflatten", {value, -1, std::vector<int64_t>{-1, view.headWidth}});
  std::vector<int64_t> order = view.order;
  std::erase(order, -1);
  if (!std::ranges::is_sorted(order)) value = builder.call("aten::permute", {value, order});
  for (int64_t dim = 0; dim < std::ssize(view.order); ++dim) {
    if (view.order[dim] == -1) value = builder.call("aten::unsqueeze", {value, dim});
  }
  return value;
}

}  // namespace

void shareKeyHeads(NativeGraph& graph) {
  for (AttentionOp* op : graph.ops<AttentionOp>()) {
    const auto key = unrepeated(op->key, graph), value = unrepeated(op->value, graph);
    if (!key && !value) continue;
    const auto decline = [&](const char* reason) { graph.noteDeclined(op->node, "grouped heads", reason); };
    if (!key || !value || key->repeats != value->repeats || op->queryHeadsPerKey != 1) {
      decline("its keys and values are not known to be repeated alike");
    } else if (graph.infoOf(op->input).rank < 3) {
      decline("its queries are not known to have heads");
    } else {
      readSizesFromSource(op->key, key->source, graph);
      readSizesFromSource(op->value, value->source, graph);
      Builder builder = Builder::before(op->node);
      op->key = insertView(*key, builder);
      op->value = insertView(*value, builder);
      op->queryHeadsPerKey = key->repeats;
    }
  }
}

}  // namespace jitquant::native
