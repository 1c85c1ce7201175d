#include "backend/native/passes.h"
#include "ir/marks.h"
#include "ops/guards.h"

namespace jitquant {
namespace {

struct FoundNorm {
  Value* input;
  runtime::Norm kind;
  double epsilon;
  Value *gains = nullptr, *offsets = nullptr;
};

std::optional<FoundNorm> matchNormOp(Node* node, NativeGraph& native) {
  const bool isLayerNorm = is(node, "aten::layer_norm");
  if (!isLayerNorm && !is(node, "aten::rms_norm")) return std::nullopt;
  const auto sizes = native.statics.ints(node->input(1));
  Value *epsilon = argument(node, "eps"), *gains = node->input(2), *offsets = argument(node, "bias");
  const auto number = epsilon->mustBeNone() ? std::numeric_limits<float>::epsilon() : native.number(epsilon);
  if (!sizes || sizes->size() != 1 || !number) return std::nullopt;
  // Without gains, nothing would check the input's width.
  Builder builder = Builder::before(node);
  if (isNone(gains, native.statics)) gains = builder.constant(at::ones(*sizes));
  if (native.vectorWidth(gains) != sizes->front()) return std::nullopt;
  if (isNone(offsets, native.statics)) offsets = nullptr;
  if (offsets && native.vectorWidth(offsets) != sizes->front()) return std::nullopt;
  return FoundNorm{node->input(0), isLayerNorm ? runtime::Norm::Layer : runtime::Norm::Rms, *number, gains,
                   offsets};
}

bool isSquareOf(Node* node, Value* input, NativeGraph& native) {
  if (node->inputs().empty() || node->input(0) != input) return false;
  return is(node, "aten::square") || (is(node, "aten::pow") && native.number(node->input(1)) == 2) ||
         (is(node, "aten::mul") && node->input(1) == input);
}

// x * rsqrt(mean(x * x, -1, keepdim=True) + eps), or x / sqrt(...)
std::optional<FoundNorm> matchRootMeanSquare(Node* node, NativeGraph& native) {
  if (!isAnyOf(node, {"aten::mul", "aten::div"}) || node->inputs().size() != 2) return std::nullopt;
  const size_t side = is(node, "aten::mul") && is(node->input(0)->node(), "aten::rsqrt") ? 0 : 1;
  Value* input = node->input(1 - side);
  Node* root = node->input(side)->node();
  if (!is(root, is(node, "aten::mul") ? "aten::rsqrt" : "aten::sqrt")) return std::nullopt;
  Node* sum = root->input(0)->node();
  if (!is(sum, "aten::add") || sum->inputs().size() != 3 || native.number(sum->input(2)) != 1)
    return std::nullopt;
  Node* mean = sum->input(0)->node();
  const auto epsilon = native.number(sum->input(1));
  if (!epsilon || !is(mean, "aten::mean") || mean->inputs().size() != 4 ||
      native.number(mean->input(2)) != 1 || !mean->input(3)->mustBeNone())
    return std::nullopt;
  const auto dims = native.statics.ints(mean->input(1));
  const auto extents = native.shapes.extentsOf(input);
  const bool isLast = dims && dims->size() == 1 &&
                      (dims->front() == -1 || (extents && dims->front() + 1 == std::ssize(*extents)));
  Node* square = mean->input(0)->node();
  const auto changes = [&](Node* step) {
    return native.aliasing.isWritten(step->output()) || native.aliasing.isPinned(step->output());
  };
  if (!isLast || !isSquareOf(square, input, native) || !native.staysUntil(input, square, node) ||
      std::ranges::any_of(std::array{square, mean, sum, root}, changes))
    return std::nullopt;
  return FoundNorm{input, runtime::Norm::Rms, *epsilon};
}

}  // namespace

Value* insertAffine(Builder& builder, Value* gains, Value* offsets) {
  gains = builder.unwrap(gains);
  offsets = offsets ? builder.unwrap(offsets)
                    : builder.script("def f(gains: Tensor):\n    return torch.zeros(gains.size(), dtype=6)",
                                     {gains});
  return markPacking(
      builder.call("aten::stack", {builder.list(c10::TensorType::get(), {gains, offsets}), 0}));
}

void callNorms(NativeGraph& native) {
  for (Node* node : allNodes(native.graph)) {
    auto norm = matchNormOp(node, native);
    if (!norm && !native.seesLayout) norm = matchRootMeanSquare(node, native);
    if (!norm || !native.shapes.isFloat32(norm->input) || native.statics.isStatic(norm->input)) continue;
    Builder builder = Builder::before(node);
    Value* result = builder.call(
        "jitquant::norm",
        {norm->input, codeOf(norm->kind),
         norm->gains ? Operand(insertAffine(builder, norm->gains, norm->offsets)) : IValue(), norm->epsilon});
    native.noteTakenIn(node, result->node());
    native.shapes.copy(norm->input, result);
    native.replace(node->output(), result);
  }
}

}  // namespace jitquant
