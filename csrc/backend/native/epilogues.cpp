#include "backend/native/activations.h"
#include "backend/native/images.h"
#include "backend/native/interpolation.h"
#include "backend/native/passes.h"
#include "ops/table.h"

namespace jitquant {
namespace {

using runtime::Combine;

class EpilogueFiller {
 public:
  explicit EpilogueFiller(NativeGraph& native) : native_(native) {}

  // In program order, so that both operands of a sum are calls by the time that it is met.
  void visit(Block* block) {
    for (Node* node = block->nodes().front(); node != block->return_node();) {
      // The call stands after the branch, so it is visited in its turn.
      if (native_.seesLayout || !callInterpolation(node, native_)) {
        for (Block* inner : node->blocks()) visit(inner);
      }
      Node* previous = node->prev();
      Node* call = hasEpilogue(node) ? node : takeInOperation(node);
      if (!call && !native_.seesLayout) call = callImageOp(node, native_);
      if (call) takeInActivation(call);
      // The node may be gone, and so may some after it.
      node = call && call != node ? previous->next() : node->next();
    }
  }

 private:
  void takeInActivation(Node* call) {
    const bool isOpen = enumArgument<runtime::Activation>(call, "activation") == runtime::Activation::None &&
                        enumArgument<Combine>(call, "combine") <= Combine::AddBefore;
    const auto found = isOpen ? findActivation(call->output(), native_) : std::nullopt;
    if (!found) return;
    setArgument(call, "activation", codeOf(found->kind));
    setArgument(call, "alpha", found->alpha);
    setArgument(call, "beta", found->beta);
    for (Node* node : found->nodes | std::views::reverse) {
      native_.noteTakenIn(node, call);
      native_.replace(node->output(), call->output());
    }
  }

  bool mayMatch(Value* first, Value* second) {
    const auto one = native_.shapes.extentsOf(first), other = native_.shapes.extentsOf(second);
    return !one || !other || std::ranges::equal(*one, *other, [](const Extent& a, const Extent& b) {
      return (a == Extent()) == (b == Extent());
    });
  }

  // The call reads the other operand earlier than the node did.
  bool canTakeIn(Value* result, Value* other, Node* node, bool multiplies) {
    Node* call = result->node();
    if (!hasEpilogue(call) || soleUser(result) != node || call->owningBlock() != node->owningBlock() ||
        enumArgument<Combine>(call, "combine") != Combine::None)
      return false;
    // A product of images is mostly one with a gate, which has a kernel of its own.
    return (!multiplies || dimsOf(call) == 0) && dominates(other->node(), call) && mayMatch(result, other);
  }

  // A sum or a product of two tensors. Returns the call that now does it.
  Node* takeInOperation(Node* node) {
    const Op* op = opOf(node);
    const bool multiplies = op && op->schema == "aten::mul.Tensor";
    if (!op || (!multiplies && op->schema != "aten::add.Tensor") || guardOf(node, native_.statics) ||
        native_.seesLayout || !native_.records.contains(node))
      return nullptr;
    const auto isUsable = [&](Value* operand) {
      return (hasEpilogue(operand->node()) || native_.shapes.isFloat32(operand)) &&
             !native_.aliasing.isPinned(operand) && !native_.statics.isStatic(operand);
    };
    if (!isUsable(node->input(0)) || !isUsable(node->input(1))) return nullptr;
    Node* call = nullptr;
    size_t side = 0;
    while (side < 2 && !canTakeIn(node->input(side), node->input(1 - side), node, multiplies)) ++side;
    if (side < 2) {
      call = node->input(side)->node();
    } else if (const auto dims = imageDimsOf(node->input(0)); dims && dims == imageDimsOf(node->input(1))) {
      Builder builder = Builder::before(node);
      call = insertWithEpilogue(builder, "jitquant::elementwise", {node->input(side = 0), IValue(), *dims})
                 ->node();
    } else {
      return nullptr;
    }
    const bool isActivated =
        enumArgument<runtime::Activation>(call, "activation") != runtime::Activation::None;
    setArgument(call, "combine",
                codeOf(multiplies    ? Combine::Multiply
                       : isActivated ? Combine::AddAfter
                                     : Combine::AddBefore));
    setArgument(call, "other", node->input(1 - side));
    native_.noteTakenIn(node, call);
    native_.replace(node->output(), call->output());
    return call;
  }

  NativeGraph& native_;
};

}  // namespace

void fillEpilogues(NativeGraph& native) {
  EpilogueFiller(native).visit(native.graph.block());
}

}  // namespace jitquant
