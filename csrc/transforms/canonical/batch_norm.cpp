#include "transforms/canonical/batch_norm.h"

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

// Without a batch dimension, the norm would scale the convolution's positions in place of its channels.
void requireBatch(Node* norm, const Conv& conv) {
  Builder builder = Builder::before(norm);
  Value* rank = builder.call("aten::dim", {norm->input(0)}, c10::IntType::get());
  builder.when(builder.call("aten::ne", {rank, conv.dims + 2}, c10::BoolType::get()), [](Builder& arm) {
    arm.raise("a convolution with a batch norm folded into it needs an input with a batch dimension");
  });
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
  if (!conv.batched) requireBatch(norm, conv);
  norm->output()->replaceAllUsesWith(node->output());
  norm->destroy();
}

// The second operand of a sum, product or quotient, as a vector, if it has one static value for each channel.
Value* channelOperand(Builder& builder, Node* op, const Conv& conv, StaticValues& statics) {
  const auto tensor = op->inputs().size() > 1 ? statics.tensor(op->input(1)) : std::nullopt;
  const bool fits = tensor && tensor->scalar_type() == at::kFloat && tensor->numel() == conv.outputChannels &&
                    tensor->dim() > conv.dims && tensor->dim() <= conv.dims + 2 &&
                    tensor->size(-conv.dims - 1) == conv.outputChannels;
  return fits ? builder.call("aten::flatten", {builder.reuse(op->input(1)), 0, -1}) : nullptr;
}

bool foldChannelOp(Node* node, const Conv& conv, StaticValues& statics) {
  Node* op = soleDataUser(node->output());
  const bool adds = op && is(op, "aten::add") && statics.number(op->input(2)) == 1;
  if (!adds && !(op && isAnyOf(op, {"aten::mul", "aten::div"}) && op->inputs().size() == 2)) return false;
  Builder builder = Builder::before(node);
  Value* operand = channelOperand(builder, op, conv, statics);
  if (!operand) return false;
  Value* bias = tensorOr(builder, node->input(2), 0, operand, statics);
  if (adds) {
    node->replaceInput(2, builder.call("aten::add", {bias, operand, 1}));
  } else {
    Value* factor = is(op, "aten::div") ? builder.call("aten::reciprocal", {operand}) : operand;
    node->replaceInput(1, scaleOutputChannels(builder, node->input(1), factor, conv));
    node->replaceInput(2, builder.call("aten::mul", {bias, factor}));
  }
  replaceNode(op, node->output());
  return true;
}

}  // namespace

std::optional<int64_t> fixedChannels(Node* norm, StaticValues& statics) {
  if (!is(norm, "aten::batch_norm") || statics.number(argument(norm, "training")) != 0) return std::nullopt;
  const auto mean = statics.tensor(norm->input(3));
  if (!mean || !statics.tensor(norm->input(4)) || !statics.number(argument(norm, "eps"))) return std::nullopt;
  const bool fixed = std::ranges::all_of(norm->inputs().slice(1, 4), [&](Value* input) {
    return isNoneOrVector(input, mean->numel(), statics);
  });
  return fixed ? std::optional(mean->numel()) : std::nullopt;
}

void foldChannelFactors(Graph& graph, StaticValues& statics) {
  std::vector<Node*> convs = allNodes(graph);
  std::erase_if(convs, [&](Node* node) { return !hasFamily(node, Family::Conv) || guardOf(node, statics); });
  for (Node* node : convs) {
    while (foldChannelOp(node, *convOf(node, statics), statics)) {
    }
  }
}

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
