#include "transforms/speed/views.h"

#include "ir/builder.h"
#include "ops/table.h"
#include "ops/traits.h"

namespace jitquant {
namespace {

class ViewSimplifier {
 public:
  ViewSimplifier(Shapes& shapes, const Aliasing& aliasing, StaticValues& statics)
      : shapes_(shapes), aliasing_(aliasing), statics_(statics) {}

  void visit(Node* node) {
    if (node->outputs().size() != 1 || node->inputs().empty() || statics_.isStatic(node->output())) return;
    if (node->output()->type()->kind() == c10::TypeKind::IntType) return reuseSize(node->output());
    if (!isTensor(node->output()) || !isStable(node->output()) || !isStable(node->input(0))) return;
    if (is(node, "aten::cat")) return mergeConcatenations(node);
    if (isReshape(node) && skipFlattening(node)) return;
    if (changesNothing(node) && !aliasing_.isReturned(node->output()) && !aliasing_.isStored(node->output()))
      node->output()->replaceAllUsesWith(node->input(0));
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
    if (isReshape(node)) return shapes_.extentsOf(node->output()) == shapes_.extentsOf(input);
    // A reshape copies if it must.
    if (is(node, "aten::contiguous"))
      return std::ranges::all_of(node->output()->uses(), [&](const Use& use) {
        return hasRule(use.user, Rule::Metadata) ||
               (is(use.user, "aten::reshape") && isContiguousAfterwards(use.user->output()));
      });
    if (!is(node, "aten::to") || !shapes_.isFloat32(input) || !shapes_.isFloat32(node->output()))
      return false;
    return node->schema().overload_name() == "dtype" && statics_.number(argument(node, "copy")) == 0 &&
           argument(node, "memory_format")->mustBeNone();
  }

  bool skipFlattening(Node* restore) {
    Node* linear = restore->input(0)->node();
    if (!is(linear, "aten::linear") || !soleUser(linear->output()) || !isReshape(linear->input(0)->node()))
      return false;
    Value *flat = linear->input(0), *rows = flat->node()->input(0);
    auto wanted = shapes_.extentsOf(rows);
    const auto read = shapes_.extentsOf(flat), made = shapes_.extentsOf(linear->output());
    if (!wanted || wanted->empty() || !made || wanted->back() != read->back() || !isStable(rows) ||
        !isStable(flat) || guardOf(linear, statics_))
      return false;
    wanted->back() = made->back();
    if (wanted != shapes_.extentsOf(restore->output())) return false;
    linear->replaceInput(0, rows);
    shapes_.copy(restore->output(), linear->output());
    restore->output()->replaceAllUsesWith(linear->output());
    return true;
  }

  static Node* partsOf(Node* cat) {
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
  std::map<Extent, Value*> sizes_;
};

}  // namespace

void simplifyViews(Graph& graph, Shapes& shapes, const Aliasing& aliasing, StaticValues& statics) {
  ViewSimplifier simplifier(shapes, aliasing, statics);
  for (Node* node : allNodes(graph)) simplifier.visit(node);
}

}  // namespace jitquant
