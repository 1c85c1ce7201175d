#include "ops/conv.h"
#include "ops/table.h"
#include "transforms/canonical/canonicalize.h"

namespace jitquant {
namespace {

bool isNoneOrVector(Value* value, int64_t length, StaticValues& statics) {
  const auto known = statics.get(value);
  if (!known || known->isNone()) return known.has_value();
  const at::Tensor& tensor = known->toTensor();
  return tensor.scalar_type() == at::kFloat && tensor.dim() == 1 && tensor.size(0) == length;
}

// The number of channels, if the norm is a fixed scale and shift of each.
std::optional<int64_t> fixedChannels(Node* norm, StaticValues& statics) {
  if (!is(norm, "aten::batch_norm") || statics.number(argument(norm, "training")) != 0) return std::nullopt;
  const auto mean = statics.tensor(norm->input(3));
  if (!mean || !statics.tensor(norm->input(4)) || !statics.number(argument(norm, "eps"))) return std::nullopt;
  const bool fixed = std::ranges::all_of(norm->inputs().slice(1, 4), [&](Value* input) {
    return isNoneOrVector(input, mean->numel(), statics);
  });
  return fixed ? std::optional(mean->numel()) : std::nullopt;
}

// Arguments of optional type are known not to be None here.
Value* asTensor(Builder& builder, Value* value) {
  return builder.unwrap(builder.reuse(value));
}

Value* tensorOr(Builder& builder, Value* value, double fill, Value* like, StaticValues& statics) {
  if (!statics.get(value)->isNone()) return asTensor(builder, value);
  return builder.script("def f(like: Tensor, fill: float):\n    return torch.full_like(like, fill)",
                        {like, fill});
}

// A transposed weight is (groups * inputs a group, outputs a group, window...).
Value* scaleOutputChannels(Builder& builder, Value* weight, Value* factor, const Conv& conv) {
  std::vector<int64_t> shape(conv.dims + 2, 1);
  if (conv.transposed) {
    shape[0] = conv.groups;
    shape[1] = -1;
    return builder.call("aten::mul", {weight, builder.call("aten::repeat_interleave",
                                                           {builder.call("aten::reshape", {factor, shape}),
                                                            conv.inputChannels / conv.groups, 0, IValue()})});
  }
  shape[0] = -1;
  return builder.call("aten::mul", {weight, builder.call("aten::reshape", {factor, shape})});
}

void fold(Node* node, const Conv& conv, Node* norm, StaticValues& statics) {
  Builder builder = Builder::before(node);
  Value* mean = asTensor(builder, norm->input(3));
  Value* gain = tensorOr(builder, norm->input(1), 1, mean, statics);
  Value* shift = tensorOr(builder, norm->input(2), 0, mean, statics);
  Value* bias = tensorOr(builder, node->input(2), 0, mean, statics);
  Value* variance =
      builder.call("aten::add", {asTensor(builder, norm->input(4)), builder.reuse(argument(norm, "eps")), 1});
  Value* inverseDeviation = builder.call("aten::rsqrt", {variance});
  node->replaceInput(1, scaleOutputChannels(builder, node->input(1),
                                            builder.call("aten::mul", {gain, inverseDeviation}), conv));
  node->replaceInput(2, builder.script(R"(
def f(bias: Tensor, mean: Tensor, inverse_deviation: Tensor, gain: Tensor, shift: Tensor):
    return (bias - mean) * inverse_deviation * gain + shift
)",
                                       {bias, mean, inverseDeviation, gain, shift}));
  norm->output()->replaceAllUsesWith(node->output());
  norm->destroy();
}

}  // namespace

void foldBatchNorm(Graph& graph, StaticValues& statics) {
  for (Node* norm : allNodes(graph)) {
    const auto channels = fixedChannels(norm, statics);
    if (!channels) continue;
    Node* producer = norm->input(0)->node();
    const auto conv = soleDataUser(norm->input(0)) == norm ? convOf(producer, statics) : std::nullopt;
    if (conv && conv->outputChannels == *channels && isNoneOrVector(producer->input(2), *channels, statics) &&
        statics.tensor(producer->input(1))->scalar_type() == at::kFloat) {
      fold(producer, *conv, norm, statics);
      continue;
    }
    Builder builder = Builder::before(norm);
    Value* mean = asTensor(builder, norm->input(3));
    norm->replaceInput(1, tensorOr(builder, norm->input(1), 1, mean, statics));
    norm->replaceInput(2, tensorOr(builder, norm->input(2), 0, mean, statics));
  }
}

}  // namespace jitquant
