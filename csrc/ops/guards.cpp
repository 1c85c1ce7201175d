#include "ops/guards.h"

#include "ops/conv.h"
#include "ops/table.h"

namespace jitquant {
namespace {

Reason checkParameter(std::string_view role, const std::optional<at::Tensor>& tensor) {
  if (!tensor)
    return c10::str("its ", role,
                    " is not constant: it depends on the inputs, or on an attribute that can change");
  if (tensor->scalar_type() != at::kFloat)
    return c10::str("its ", role, " is ", tensor->scalar_type(), ", not float32");
  if (tensor->layout() != at::kStrided) return c10::str("its ", role, " is not a dense tensor");
  if (tensor->numel() == 0) return c10::str("its ", role, " is empty");
  if (!std::isfinite(largestMagnitude(*tensor)))
    return c10::str("its ", role, " holds values that are not finite");
  return std::nullopt;
}

Reason checkMatrix(Value* weight, StaticValues& statics) {
  const auto tensor = statics.tensor(floatWeight(weight));
  if (auto reason = checkParameter("weight", tensor)) return reason;
  return tensor->dim() == 2 ? Reason() : "its weight is not a matrix";
}

Reason checkBias(Value* bias, int64_t channels, StaticValues& statics) {
  if (isNone(bias, statics)) return std::nullopt;
  const auto tensor = statics.tensor(bias);
  if (auto reason = checkParameter("bias", tensor)) return reason;
  return tensor->dim() == 1 && tensor->size(0) == channels ? Reason() : "its bias is not one value a channel";
}

Reason checkLayer(Value* weight, Value* bias, StaticValues& statics) {
  if (auto reason = checkMatrix(weight, statics)) return reason;
  return checkBias(bias, statics.tensor(floatWeight(weight))->size(0), statics);
}

}  // namespace

bool isNone(Value* argument, StaticValues& statics) {
  const auto known = argument ? statics.get(argument) : std::optional(IValue());
  return known && known->isNone();
}

double largestMagnitude(const at::Tensor& tensor) {
  const at::NoGradGuard noGrad;
  return at::maximum(tensor.amax().abs(), tensor.amin().abs()).item<double>();
}

Value* floatWeight(Value* weight) {
  Node* node = weight->node();
  if (is(node, "aten::_saturate_weight_to_fp16")) return node->input();
  const bool isPair =
      is(node, "aten::dequantize") &&
      isAnyOf(node->input()->node(), {"aten::quantize_per_tensor", "aten::quantize_per_channel"});
  return isPair ? node->input()->node()->input(0) : weight;
}

Reason guardLinear(Node* node, StaticValues& statics) {
  return checkLayer(node->input(1), node->input(2), statics);
}

Reason guardConv(Node* node, StaticValues& statics) {
  const auto weight = statics.tensor(floatWeight(node->input(1)));
  if (auto reason = checkParameter("weight", weight)) return reason;
  const auto conv = convOf(node, statics);
  if (!conv) return "its stride, padding, dilation or groups are not constant numbers";
  return checkBias(node->input(2), conv->outputChannels, statics);
}

Reason guardRecurrent(Node* node, StaticValues& statics) {
  Node* list = argument(node, "params")->node();
  const auto layers = statics.number(argument(node, "num_layers"));
  const auto bidirectional = statics.number(argument(node, "bidirectional"));
  const auto biases = torch::jit::constant_as<bool>(argument(node, "has_biases"));
  if (list->kind() != prim::ListConstruct || !layers || !bidirectional || !biases) {
    return "its weights or its layout are not constant";
  }
  if (statics.number(argument(node, "train")) != 0 && statics.number(argument(node, "dropout")) != 0) {
    return "it applies dropout";
  }
  if (static_cast<double>(list->inputs().size()) != *layers * (1 + *bidirectional) * (*biases ? 4 : 2)) {
    return "the int8 kernel has no projection (proj_size)";
  }
  for (const Use& use : weightUses(node)) {
    auto reason = *biases ? checkLayer(valueOf(use), list->input(use.offset + 2), statics)
                          : checkMatrix(valueOf(use), statics);
    if (reason) return reason;
  }
  return std::nullopt;
}

Reason guardCell(Node* node, StaticValues& statics) {
  if (auto reason = checkLayer(node->input(2), node->input(4), statics)) return reason;
  return checkLayer(node->input(3), node->input(5), statics);
}

Reason guardEmbedding(Node* node, StaticValues& statics) {
  return checkMatrix(node->input(0), statics);
}

Reason guardBag(Node* node, StaticValues& statics) {
  if (std::ranges::any_of(node->outputs().slice(1), &Value::hasUses)) return "its auxiliary outputs are used";
  return checkMatrix(node->input(0), statics);
}

Reason guardAlpha(Node* node, StaticValues& statics) {
  return statics.number(node->input(2)) == 1 ? Reason() : "the int8 kernel has no alpha";
}

Reason guardBatchNorm(Node* node, StaticValues& statics) {
  return statics.number(argument(node, "training")) == 0 ? Reason() : "it uses the statistics of the batch";
}

Reason guardInstanceNorm(Node* node, StaticValues& statics) {
  const bool plain = statics.number(argument(node, "use_input_stats")) == 1 &&
                     isNone(argument(node, "running_mean"), statics);
  return plain ? Reason() : "the int8 kernel has no running statistics";
}

Reason guardDivisor(Node* node, StaticValues& statics) {
  return isNone(argument(node, "divisor_override"), statics) ? Reason()
                                                             : "divisor_override can leave the input's range";
}

Reason guardDropout(Node* node, StaticValues& statics) {
  return statics.number(node->input(2)) == 0 ? Reason() : "it is in training mode";
}

Reason guardPad(Node* node, StaticValues& statics) {
  if (Value* mode = argument(node, "mode");
      mode && torch::jit::constant_as<std::string>(mode) != "constant") {
    return "only constant padding runs in int8";
  }
  Value* fill = argument(node, "value");
  return isNone(fill, statics) || statics.number(fill) == 0 ? Reason()
                                                            : "the fill value can leave the input's range";
}

Reason guardMean(Node* node, StaticValues& statics) {
  return isNone(argument(node, "dtype"), statics) ? Reason() : "it changes the dtype";
}

Reason guardSlope(Node* node, StaticValues& statics) {
  const auto slope = statics.number(node->input(1));
  return slope && *slope >= 0 && *slope <= 1 ? Reason() : "its slope can leave the input's range";
}

}  // namespace jitquant
