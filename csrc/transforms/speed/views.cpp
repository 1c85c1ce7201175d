#include "transforms/speed/views.h"

#include "ir/builder.h"
#include "ir/marks.h"
#include "ops/table.h"
#include "ops/traits.h"

namespace jitquant {
namespace {

class ViewSimplifier {
 public:
  ViewSimplifier(Shapes& shapes, const Aliasing& aliasing, StaticValues& statics,
                 std::function<bool(Node*)> isKept)
      : shapes_(shapes), aliasing_(aliasing), statics_(statics), isKept_(std::move(isKept)) {}

  void visit(Node* node) {
    if (node->outputs().size() != 1 || node->inputs().empty() || statics_.isStatic(node->output())) return;
    if (node->output()->type()->kind() == c10::TypeKind::IntType) return reuseSize(node->output());
    if (!isTensor(node->output()) || !isStable(node->output()) || !isStable(node->input(0))) return;
    if (is(node, "aten::cat")) return mergeConcatenations(node);
    if (isReshape(node) && skipFlattening(node)) return;
    if (isReshape(node)) mergeReshapes(node);
    if (is(node, "aten::unsqueeze")) mergeUnsqueezes(node);
    if (aliasing_.isReturned(node->output()) || aliasing_.isStored(node->output())) return;
    if (Value* same = changesNothing(node) ? node->input(0) : beforeCancellingMove(node))
      node->output()->replaceAllUsesWith(same);
  }

 private:
  bool isStable(Value* value) const { return !aliasing_.isPinned(value) && !aliasing_.isWritten(value); }

  bool isReshape(Node* node) {
    return isAnyOf(node, {"aten::view", "aten::reshape"}) && shapes_.extentsOf(node->output());
  }

  void reuseSize(Value* size) {
    const auto extent = shapes_.extentOf(size);
    if (!extent) return;
    if (const auto number = extent->number())
      return size->replaceAllUsesWith(Builder::before(size->node()).constant(*number));
    Value*& first = sizes_[*extent];
    first&& dominates(first->node(), size->node()) ? size->replaceAllUsesWith(first) : void(first = size);
  }

  bool isContiguousAfterwards(Value* value) const {
    return isStable(value) && std::ranges::all_of(value->uses(), [](const Use& use) {
             return hasRule(use.user, Rule::Metadata) || hasTrait(use.user, Trait::ForgetsStrides);
           });
  }

  bool changesNothing(Node* node) {
    Value* input = node->input(0);
    if (isReshape(node) || (is(node, "aten::expand") && shapes_.extentsOf(input)))
      return shapes_.extentsOf(node->output()) == shapes_.extentsOf(input);
    // A reshape copies if it must.
    if (is(node, "aten::contiguous"))
      return std::ranges::all_of(node->output()->uses(), [&](const Use& use) {
        return hasRule(use.user, Rule::Metadata) ||
               (is(use.user, "aten::reshape") && isContiguousAfterwards(use.user->output()));
      });
    if (!is(node, "aten::to") || !shapes_.dtypeOf(input) ||
        shapes_.dtypeOf(input) != shapes_.dtypeOf(node->output()))
      return false;
    // The kernels run on the CPU only, so that is where every tensor is.
    const auto isDefault = [&](const char* name, const IValue& usual) {
      const auto given = argument(node, name) ? statics_.get(argument(node, name)) : std::optional(IValue());
      return given && (given->isNone() || *given == usual);
    };
    return !argument(node, "other") && isDefault("copy", false) && isDefault("memory_format", IValue()) &&
           isDefault("device", at::Device(at::kCPU)) && isDefault("layout", at::kStrided) &&
           isDefault("pin_memory", false);
  }

  // For a transpose or permute: the input's dimension at each place of the result.
  std::optional<std::vector<int64_t>> orderOf(Node* node) {
    const auto rank =
        isAnyOf(node, {"aten::transpose", "aten::permute"}) ? shapes_.rankOf(node->input(0)) : std::nullopt;
    if (!rank) return std::nullopt;
    if (is(node, "aten::permute")) {
      auto order = statics_.ints(node->input(1));
      if (!order || std::ssize(*order) != *rank) return std::nullopt;
      for (int64_t& dim : *order) dim += dim < 0 ? *rank : 0;
      return order;
    }
    const auto first = shapes_.fromEnd(node->input(0), node->input(1)),
               second = shapes_.fromEnd(node->input(0), node->input(2));
    if (!first || !second || std::min(*first, *second) < -*rank) return std::nullopt;
    std::vector<int64_t> order(*rank);
    std::iota(order.begin(), order.end(), 0);
    std::swap(order.end()[*first], order.end()[*second]);
    return order;
  }

  // What the node gives back, if it moves nothing or undoes the move before it; else null.
  Value* beforeCancellingMove(Node* node) {
    const auto order = orderOf(node);
    if (!order) return nullptr;
    Node* previous = node->input(0)->node();
    const auto earlier = orderOf(previous);
    bool isIdentity = true, cancels = earlier && isStable(previous->input(0));
    for (int64_t place = 0; const int64_t dim : *order) {
      isIdentity &= dim == place;
      cancels = cancels && dim >= 0 && dim < std::ssize(*earlier) && (*earlier)[dim] == place;
      ++place;
    }
    return isIdentity ? node->input(0) : cancels ? previous->input(0) : nullptr;
  }

  // The inner view may also check that the elements divide among its sizes. The outer must check as much.
  void mergeReshapes(Node* outer) {
    Node* inner = outer->input(0)->node();
    if (!isReshape(inner) || !soleUser(inner->output()) || !isStable(inner->input(0)) ||
        (is(outer, "aten::view") && is(inner, "aten::reshape")))
      return;
    const auto source = shapes_.extentsOf(inner->input(0));
    if (source && productOf(*source) == productOf(*shapes_.extentsOf(inner->output())))
      outer->replaceInput(0, inner->input(0));
  }

  // index[None, None, :, None] is three calls.
  void mergeUnsqueezes(Node* last) {
    Value* result = last->output();
    if (Node* next = soleUser(result); next && is(next, "aten::unsqueeze")) return;
    Value* vector = result;
    while (is(vector->node(), "aten::unsqueeze")) vector = vector->node()->input(0);
    if (vector == last->input(0) || !is(vector->node(), "aten::arange") || !isStable(vector) ||
        !shapes_.extentsOf(result))
      return;
    std::vector<int64_t> sizes;
    for (const Extents extents = *shapes_.extentsOf(result); const Extent& size : extents)
      sizes.push_back(size == Extent() ? 1 : -1);
    Value* view = Builder::before(last).call("aten::view", {vector, sizes});
    shapes_.copy(result, view);
    if (!aliasing_.isReturned(result) && !aliasing_.isStored(result)) result->replaceAllUsesWith(view);
  }

  // The layer's own use of its rows, or those of the scaling of channels that SmoothQuant has put before it.
  std::vector<Use> readersOfRows(Node* linear) {
    Node* scaling = linear->input(0)->node();
    if (!isMarkedChannelScaling(scaling) || !soleUser(linear->input(0))) return {{linear, 0}};
    const size_t rows = is(scaling, "aten::addcmul") ? 1 : 0;
    std::vector<Use> readers{{scaling, rows}};
    Value* gains = scaling->input(rows + 1);
    if (is(gains->node(), "aten::expand_as") && soleUser(gains) &&
        gains->node()->input(1) == scaling->input(rows)) {
      readers.emplace_back(gains->node(), 1);
      gains = gains->node()->input(0);
    }
    return shapes_.rankOf(gains) == 1 ? readers : std::vector<Use>{{linear, 0}};
  }

  bool skipFlattening(Node* restore) {
    Node* linear = restore->input(0)->node();
    if (!is(linear, "aten::linear") || !soleUser(linear->output())) return false;
    const std::vector<Use> readers = readersOfRows(linear);
    Value* flat = valueOf(readers[0]);
    if (!isReshape(flat->node())) return false;
    Value* rows = flat->node()->input(0);
    auto wanted = shapes_.extentsOf(rows);
    const auto made = shapes_.extentsOf(linear->output());
    if (!wanted || wanted->empty() || !made || !isStable(rows) || !isStable(flat) ||
        guardOf(linear, statics_))
      return false;
    // With as many rows before as after, they had the layer's width, whether or not that is proved.
    wanted->back() = made->back();
    if (wanted != shapes_.extentsOf(restore->output())) return false;
    for (const Use& reader : readers) {
      reader.user->replaceInput(reader.offset, rows);
      shapes_.copy(rows, reader.user->output());
    }
    shapes_.copy(restore->output(), linear->output());
    restore->output()->replaceAllUsesWith(linear->output());
    return true;
  }

  Node* partsOf(Node* cat) const {
    if (isKept_(cat)) return nullptr;
    Node* list = cat->input(0)->node();
    return is(cat, "aten::cat") && cat->inputs().size() == 2 && list->kind() == prim::ListConstruct &&
                   soleUser(list->output())
               ? list
               : nullptr;
  }

  // A cache that starts from an empty tensor would otherwise be copied twice at each step.
  void mergeConcatenations(Node* cat) {
    Node* list = partsOf(cat);
    const auto dim = statics_.number(cat->input(1));
    if (!list || !dim || !std::ranges::all_of(list->inputs(), [&](Value* part) { return isStable(part); }))
      return;
    std::vector<Value*> parts;
    for (Value* part : list->inputs()) {
      Node* inner = is(part->node(), "aten::cat") && soleUser(part) ? partsOf(part->node()) : nullptr;
      const bool merges = inner && statics_.number(part->node()->input(1)) == dim &&
                          std::ranges::all_of(inner->inputs(), [&](Value* own) { return isStable(own); });
      merges ? void(parts.insert(parts.end(), inner->inputs().begin(), inner->inputs().end()))
             : parts.push_back(part);
    }
    const auto isEmpty = [&](Value* part) {
      return shapes_.isFloat32(part) && shapes_.extentsOf(part) == Extents{{0}};
    };
    if (std::ranges::any_of(parts, [&](Value* part) { return shapes_.isFloat32(part) && !isEmpty(part); }))
      std::erase_if(parts, isEmpty);
    if (!std::ranges::equal(parts, list->inputs()))
      cat->replaceInput(0, Builder::before(cat).list(c10::TensorType::get(), parts));
  }

  Shapes& shapes_;
  const Aliasing& aliasing_;
  StaticValues& statics_;
  std::function<bool(Node*)> isKept_;
  std::map<Extent, Value*> sizes_;
};

}  // namespace

void simplifyViews(Graph& graph, Shapes& shapes, const Aliasing& aliasing, StaticValues& statics,
                   const std::function<bool(Node*)>& isKept) {
  ViewSimplifier simplifier(shapes, aliasing, statics, isKept);
  for (Node* node : allNodes(graph)) simplifier.visit(node);
}

}  // namespace jitquant
