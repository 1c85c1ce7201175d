#include "backend/native/passes.h"

namespace jitquant {
namespace {

class RotationMatcher {
 public:
  explicit RotationMatcher(NativeGraph& native) : native_(native) {}

  // The input, the cosines and the sines.
  std::optional<std::array<Value*, 3>> match(Node* sum) {
    if (!is(sum, "aten::add") || sum->inputs().size() != 3 || native_.number(sum->input(2)) != 1)
      return std::nullopt;
    Node *straight = made(sum->input(0), "aten::mul"), *turned = made(sum->input(1), "aten::mul");
    Node* cat = straight && turned ? made(turned->input(0), "aten::cat") : nullptr;
    Node* halves = cat && soleUser(cat->input(0)) ? made(cat->input(0), "prim::ListConstruct") : nullptr;
    Node* negation = halves && halves->inputs().size() == 2 ? made(halves->input(0), "aten::neg") : nullptr;
    if (!negation) return std::nullopt;
    const std::array operands{straight->input(0), straight->input(1), turned->input(1)};
    const auto extents = native_.shapes.extentsOf(operands[0]);
    const int64_t width = extents && !extents->empty() ? extents->back().number().value_or(0) : 0;
    const auto isUsable = [&](Value* operand) {
      return isStable(operand) && native_.shapes.isFloat32(operand) && mayHaveWidth(operand, width);
    };
    const bool fits = width > 0 && width % 2 == 0 && std::ranges::all_of(operands, isUsable) &&
                      native_.shapes.fromEnd(operands[0], cat->input(1)) == -1 &&
                      isSlice(negation->input(0), operands[0], width / 2, width, width) &&
                      isSlice(halves->input(1), operands[0], 0, width / 2, width);
    return fits ? std::optional(operands) : std::nullopt;
  }

 private:
  bool isStable(Value* value) const {
    return !native_.aliasing.isPinned(value) && !native_.aliasing.isWritten(value);
  }
  Node* made(Value* value, std::string_view kind) const {
    return is(value->node(), kind) && isStable(value) ? value->node() : nullptr;
  }

  bool mayHaveWidth(Value* operand, int64_t width) const {
    const auto extents = native_.shapes.extentsOf(operand);
    return !extents || (!extents->empty() && extents->back().number().value_or(width) == width);
  }

  bool isSlice(Value* value, Value* whole, int64_t start, int64_t end, int64_t width) const {
    Node* slice = made(value, "aten::slice");
    if (!slice || slice->input(0) != whole || native_.shapes.fromEnd(whole, slice->input(1)) != -1 ||
        native_.number(slice->input(4)) != 1)
      return false;
    const auto bound = [&](size_t index, double usual) {
      return slice->input(index)->mustBeNone()
                 ? usual
                 : std::min<double>(native_.number(slice->input(index)).value_or(-1), width);
    };
    return bound(2, 0) == start && bound(3, width) == end;
  }

  NativeGraph& native_;
};

}  // namespace

void callRotations(NativeGraph& native) {
  for (Node* node : native.seesLayout ? std::vector<Node*>() : allNodes(native.graph)) {
    const auto operands = RotationMatcher(native).match(node);
    if (!operands) continue;
    Value* result = Builder::before(node).call("jitquant::rotate", {operands->begin(), operands->end()});
    native.noteTakenIn(node, result->node());
    native.replace(node->output(), result);
  }
}

}  // namespace jitquant
