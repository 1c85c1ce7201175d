#include "transforms/speed/selections.h"

#include "ir/builder.h"
#include "ops/shape_rules.h"
#include "ops/table.h"
#include "ops/traits.h"
#include "transforms/speed/row_wise.h"

namespace jitquant {
namespace {

constexpr const char* kHasRank = R"(
def f(x: Tensor, rank: int) -> bool:
    return x.dim() >= rank
)";

constexpr const char* kHasSameRows = R"(
def f(holds: bool, x: Tensor, other: Tensor) -> bool:
    return holds and x.size()[:-1] == other.size()[:-1]
)";

// One indexing op, or several in a row as in x[0, -1].
struct Selection {
  std::vector<Node*> nodes = {};
  int64_t minRank = 0;  // with fewer dimensions, it would select within the rows, or raise
  int64_t droppedDims = 0;

  // Whether `node` selects rows of what the others give. If so, it is added.
  bool extend(Node* node, Shapes& shapes);
};

struct Hoisting {
  Selection selection;
  std::vector<Node*> steps;       // in program order; nothing but the selection reads what they make
  std::vector<Use> entries = {};  // through which the steps read rows that are made elsewhere
  // What is not proved, and so is checked at each call.
  bool checksRank = false;
  std::vector<Use> mayBroadcast = {};  // the entries that may have other rows than the first
};

// x[:, 1:] and x[:, :-1] keep so many rows that copying them would cost more than it saves.
bool onlyTrimsEnds(Node* slice, Shapes& shapes) {
  const auto [start, end, step] = boundsOfSlice(slice, shapes);
  return start >= 0 && end && (*end < 0 || *end == SliceBounds::kOpenEnd) && step == 1;
}

// x[arange(batch), position] takes a row of each sample. Other indices may ask for more rows than there are.
std::optional<int64_t> lastDimOfIndexing(Node* index, Shapes& shapes) {
  const auto indices = elementsOf(index->input(1));
  const auto isPosition = [&](Value* tensor) { return shapes.dtypeOf(tensor) == at::kLong; };
  if (!indices || indices->size() < 2 || !is(indices->front()->node(), "aten::arange") ||
      !std::ranges::all_of(*indices, isPosition))
    return std::nullopt;
  return std::ssize(*indices) - 1;
}

// The innermost dimension of which the node keeps a part, as the node counts it.
std::optional<int64_t> selectedDim(Node* node, Shapes& shapes) {
  if (!isAnyOf(node, {"aten::select", "aten::narrow", "aten::slice", "aten::index"}) ||
      !isTensor(node->input(0)))
    return std::nullopt;
  if (is(node, "aten::index")) return lastDimOfIndexing(node, shapes);
  if (is(node, "aten::slice") && onlyTrimsEnds(node, shapes)) return std::nullopt;
  return wholeNumber(node->input(1), shapes);
}

bool Selection::extend(Node* node, Shapes& shapes) {
  const auto dim = selectedDim(node, shapes);
  // The rank after an `index` depends on its indices.
  if (!dim || *dim == -1 || *dim < -kMaxRank || *dim > kMaxRank || shapes.aliasing.isPinned(node->output()) ||
      (!nodes.empty() && is(nodes.back(), "aten::index")))
    return false;
  nodes.push_back(node);
  minRank = std::max(minRank, droppedDims + (*dim < 0 ? -*dim : *dim + 2));
  droppedDims += is(node, "aten::select");
  return true;
}

bool haveSameRows(const std::optional<Extents>& one, const std::optional<Extents>& other) {
  return one && other && !one->empty() && one->size() == other->size() &&
         std::equal(one->begin(), one->end() - 1, other->begin());
}

class HoistingFinder {
 public:
  explicit HoistingFinder(Shapes& shapes) : shapes_(shapes), aliasing_(shapes.aliasing) {}

  std::vector<Hoisting> findIn(Block* block) {
    std::vector<Hoisting> found;
    Movable movable;
    for (Node* node : block->nodes()) {
      for (Block* inner : node->blocks()) std::ranges::move(findIn(inner), std::back_inserter(found));
      // The steps move down to the selection, but not past a change of the grad mode or of autocast.
      if (node->hasSideEffects()) movable = Movable();
      if (auto uses = rowUsesIfMovable(node, movable)) {
        movable.emplace(node, std::move(*uses));
      } else if (auto hoisting = match(node, movable)) {
        found.push_back(std::move(*hoisting));
      }
    }
    return found;
  }

 private:
  // The nodes that can become steps, each with its uses of rows.
  using Movable = std::unordered_map<Node*, std::vector<Use>>;

  // Such as a table of positions, or one row for each sample. It has no row of its own for each that is kept.
  bool isBroadcast(const Use& use) {
    if (shapes_.statics.isStatic(valueOf(use))) return true;
    const auto own = shapes_.extentsOf(valueOf(use)), result = shapes_.extentsOf(use.user->output(0));
    if (!own || !result) return false;
    if (own->size() != result->size()) return true;
    for (size_t dim = 0; dim + 1 < own->size(); ++dim) {
      if ((*own)[dim] == Extent() && (*result)[dim] != Extent()) return true;
    }
    return false;
  }

  std::optional<std::vector<Use>> rowUsesIfMovable(Node* node, const Movable& movable) {
    if (node->kind() == prim::dtype) return std::vector<Use>();
    const bool unpacksParts = node->kind() == prim::ListUnpack && movable.contains(node->input()->node()) &&
                              soleUser(node->input()) && !node->outputs().empty();
    const std::vector<Use> uses = unpacksParts ? std::vector<Use>{{node, 0}} : rowUses(node, shapes_);
    const auto isPinned = [&](Value* value) { return aliasing_.isPinned(value); };
    // What is written may have changed by the time of the selection, unless only this node can reach it.
    const auto mayChange = [&](Value* input) {
      return isPinned(input) ||
             (aliasing_.isWritten(input) &&
              !(soleUser(input) && input->node()->outputs().size() == 1 && movable.contains(input->node())));
    };
    if (uses.empty() || std::ranges::any_of(uses, [&](const Use& use) { return isBroadcast(use); }) ||
        std::ranges::any_of(node->inputs(), mayChange) || std::ranges::any_of(node->outputs(), isPinned))
      return std::nullopt;
    return uses;
  }

  // The movable nodes of whose results only the selected rows are needed.
  static std::vector<Node*> stepsBefore(Node* selection, const Movable& movable) {
    std::unordered_set<Node*> taken;
    const auto needsNoRows = [&](const Use& use) {
      return taken.contains(use.user) &&
             (valueOf(use)->node()->kind() == prim::dtype || use.user->kind() == prim::dtype ||
              (is(use.user, "aten::type_as") && use.offset == 1));
    };
    const auto needsSelectedRows = [&](const Use& use) {
      if (use.user == selection) return use.offset == 0;
      return taken.contains(use.user) &&
             std::ranges::count(movable.at(use.user), use.offset, &Use::offset) > 0;
    };
    const auto canJoin = [&](Node* node) {
      std::vector<Use> uses;
      for (Value* output : node->outputs())
        std::ranges::remove_copy_if(output->uses(), std::back_inserter(uses), needsNoRows);
      return (node->kind() == prim::dtype || !uses.empty()) && std::ranges::all_of(uses, needsSelectedRows);
    };
    // Last first, so that each node is judged after all the steps that read it.
    std::set<Node*, decltype([](Node* one, Node* other) { return one->isAfter(other); })> candidates;
    const auto consider = [&](Value* input) {
      if (movable.contains(input->node())) candidates.insert(input->node());
    };
    std::vector<Node*> steps;
    for (consider(selection->input(0)); !candidates.empty();) {
      Node* node = candidates.extract(candidates.begin()).value();
      if (!canJoin(node)) continue;
      taken.insert(node);
      steps.push_back(node);
      std::ranges::for_each(node->inputs(), consider);
    }
    std::ranges::reverse(steps);
    return steps;
  }

  std::optional<Hoisting> match(Node* node, const Movable& movable) {
    Selection selection;
    if (!selection.extend(node, shapes_)) return std::nullopt;
    Hoisting hoisting{selection, stepsBefore(node, movable)};
    if (std::ranges::none_of(hoisting.steps, [](Node* step) { return hasFamily(step, Family::Linear); }))
      return std::nullopt;

    const std::unordered_set<Node*> steps(hoisting.steps.begin(), hoisting.steps.end());
    for (Node* step : hoisting.steps) {
      std::ranges::copy_if(movable.at(step), std::back_inserter(hoisting.entries),
                           [&](const Use& use) { return !steps.contains(valueOf(use)->node()); });
    }
    // The first is the one that the others are compared with, so it is best if its rank is known.
    std::ranges::stable_partition(
        hoisting.entries, [&](const Use& entry) { return shapes_.rankOf(valueOf(entry)).has_value(); });
    const auto extents = shapes_.extentsOf(valueOf(hoisting.entries.front()));
    if (extents && std::ssize(*extents) < selection.minRank) return std::nullopt;
    hoisting.checksRank = !extents;
    std::unordered_set<Value*> seen{valueOf(hoisting.entries.front())};
    for (const Use& entry : hoisting.entries) {
      if (seen.insert(valueOf(entry)).second && !haveSameRows(shapes_.extentsOf(valueOf(entry)), extents))
        hoisting.mayBroadcast.push_back(entry);
    }

    // Without a rank, the next selection may well be one of channels, as in x[:, 0, :10].
    while (Node* next = extents ? readerThatFollows(selection.nodes.back()) : nullptr) {
      if (!selection.extend(next, shapes_) || selection.minRank > std::ssize(*extents)) break;
      hoisting.selection = selection;
    }
    return hoisting;
  }

  // The only reader of the node's result, if it reads that first and only constants stand between the two.
  static Node* readerThatFollows(Node* node) {
    Node* next = node->next();
    while (next->kind() == prim::Constant) next = next->next();
    return next == soleUser(node->output()) && next->input(0) == node->output() ? next : nullptr;
  }

  Shapes& shapes_;
  const Aliasing& aliasing_;
};

Value* repeatSelection(Builder& builder, const Selection& selection, Value* tensor) {
  for (Node* node : selection.nodes) {
    std::vector<Value*> inputs = node->inputs().vec();
    inputs[0] = tensor;
    if (is(node, "aten::index"))  // a list with one reader is known not to change
      inputs[1] = builder.list(inputs[1]->type()->containedType(0), inputs[1]->node()->inputs().vec());
    tensor = builder.repeat(node, inputs)->output();
  }
  return tensor;
}

// Whether the selection can come first in this call; null if it always can.
Value* insertChecks(Builder& builder, const Hoisting& hoisting) {
  Value* first = valueOf(hoisting.entries.front());
  Value* holds =
      hoisting.checksRank ? builder.script(kHasRank, {first, hoisting.selection.minRank}) : nullptr;
  for (const Use& entry : hoisting.mayBroadcast)
    holds = builder.script(kHasSameRows, {holds ? holds : builder.constant(true), first, valueOf(entry)});
  return holds;
}

// The steps are the same whether the selection comes before or after them, so no branch holds a layer.
void hoist(const Hoisting& hoisting) {
  const Selection& selection = hoisting.selection;
  Node* last = selection.nodes.back();
  Builder builder = Builder::before(last);
  Value* isEarly = insertChecks(builder, hoisting);
  std::unordered_map<Value*, Value*> selected;
  for (const Use& entry : hoisting.entries) {
    Value* whole = valueOf(entry);
    // The steps then give a contiguous result, on which any view works.
    const auto select = [&](Builder& here) {
      return here.contiguous(repeatSelection(here, selection, whole));
    };
    Value*& rows = selected[whole];
    if (!rows)
      rows = isEarly ? builder.select(isEarly, select, [&](Builder&) { return whole; }) : select(builder);
    entry.user->replaceInput(entry.offset, rows);
  }
  for (Node* step : hoisting.steps) {
    step->moveBefore(last);
    countDimFromEnd(step);
  }
  Value* result = selection.nodes.front()->input(0);
  const auto selectLate = [&](Builder& here) { return repeatSelection(here, selection, result); };
  last->output()->replaceAllUsesWith(
      isEarly ? builder.select(isEarly, [&](Builder&) { return result; }, selectLate) : result);
  for (Node* node : selection.nodes | std::views::reverse) {
    Node* indices = is(node, "aten::index") ? node->input(1)->node() : nullptr;
    node->destroy();
    if (indices) indices->destroy();
  }
}

}  // namespace

void hoistSelections(Graph& graph, StaticValues& statics) {
  const Aliasing aliasing(graph);
  if (codeSeesLayout(graph, aliasing)) return;
  Shapes shapes(graph, statics, aliasing);
  std::ranges::for_each(HoistingFinder(shapes).findIn(graph.block()), hoist);
}

}  // namespace jitquant
