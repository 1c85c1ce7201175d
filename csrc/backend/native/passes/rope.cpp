// Rotary position embeddings (RoPE) in the spelling that rotates halves become one op.
#include "backend/native/passes/passes.h"

namespace jitquant::native {
namespace {

class RopeMatcher {
 public:
  explicit RopeMatcher(NativeGraph& graph) : graph_(graph) {}

  // The input, the cosines and the sines.
  Match<std::array<Value*, 3>> match(Node* sum) {
    if (!is(sum, "aten::add") || sum->inputs().size() != 3 || graph_.number(sum->input(2)) != 1) return {};
    Node *straight = made(sum->input(0), "aten::mul"), *turned = made(sum->input(1), "aten::mul");
    Node* cat = straight && turned ? made(turned->input(0), "aten::cat") : nullptr;
    Node* halves = cat && soleUser(cat->input(0)) ? made(cat->input(0), "prim::ListConstruct") : nullptr;
    Node* negation = halves && halves->inputs().size() == 2 ? made(halves->input(0), "aten::neg") : nullptr;
    if (!negation || graph_.needsGradient(sum)) return {};
    const std::array operands{straight->input(0), straight->input(1), turned->input(1)};
    const auto extents = graph_.shapes.extentsOf(operands[0]);
    const int64_t width = extents && !extents->empty() ? extents->back().number().value_or(0) : 0;
    const auto isUsable = [&](Value* operand) {
      return graph_.shapes.isFloat32(operand) && mayHaveWidth(operand, width);
    };
    if (!is(negation->input(0)->node(), "aten::slice") || !is(halves->input(1)->node(), "aten::slice"))
      return {};
    if (width <= 0 || width % 2 != 0) return Declined{"the width of its heads is not known to be even"};
    if (!std::ranges::all_of(operands, isUsable))
      return Declined{"its operands are not known to be float32 of one width"};
    if (graph_.shapes.fromEnd(operands[0], cat->input(1)) != -1 ||
        !isSlice(negation->input(0), operands[0], width / 2, width, width) ||
        !isSlice(halves->input(1), operands[0], 0, width / 2, width))
      return Declined{"it does not swap the two halves of the last dimension"};
    const std::array tensors{operands[0],        operands[1],     operands[2],      straight->output(),
                             turned->output(),   cat->output(),   halves->output(), negation->output(),
                             negation->input(0), halves->input(1)};
    if (!std::ranges::all_of(tensors, [&](Value* tensor) { return graph_.isNeverWritten(tensor); }))
      return kChangedInPlace;
    if (graph_.isLayoutObserved(sum->output())) return kLayoutIsObserved;
    return operands;
  }

 private:
  static Node* made(Value* value, std::string_view kind) {
    return is(value->node(), kind) ? value->node() : nullptr;
  }

  bool mayHaveWidth(Value* operand, int64_t width) const {
    const auto extents = graph_.shapes.extentsOf(operand);
    return !extents || (!extents->empty() && extents->back().number().value_or(width) == width);
  }

  bool isSlice(Value* value, Value* whole, int64_t start, int64_t end, int64_t width) const {
    Node* slice = made(value, "aten::slice");
    if (!slice || slice->input(0) != whole || graph_.shapes.fromEnd(whole, slice->input(1)) != -1 ||
        graph_.number(slice->input(4)) != 1)
      return false;
    const auto bound = [&](size_t index, double usual) {
      return slice->input(index)->mustBeNone()
                 ? usual
                 : std::min<double>(graph_.number(slice->input(index)).value_or(-1), width);
    };
    return bound(2, 0) == start && bound(3, width) == end;
  }

  NativeGraph& graph_;
};

}  // namespace

void raiseRope(NativeGraph& graph) {
  for (Node* node : allNodes(graph.script)) {
    const auto operands = graph.accept(RopeMatcher(graph).match(node), node, "RoPE");
    if (!operands) continue;
    RopeOp& op = graph.insert<RopeOp>(node);
    op.input = (*operands)[0];
    op.cos = (*operands)[1];
    op.sin = (*operands)[2];
    graph.fuse(node, op);
  }
}

}  // namespace jitquant::native
