#include "ops/conv.h"

#include "ir/marks.h"
#include "ops/guards.h"
#include "ops/table.h"

namespace jitquant {

std::optional<Conv> convOf(Node* node, StaticValues& statics) {
  const Op* op = opOf(node);
  const auto weight =
      op && op->family == Family::Conv ? statics.tensor(floatWeight(node->input(1))) : std::nullopt;
  if (!weight || weight->dim() < 3 || weight->dim() > 5) return std::nullopt;

  Conv conv;
  conv.dims = weight->dim() - 2;
  conv.window = weight->sizes().slice(2).vec();
  const auto read = [&](const char* name, std::vector<int64_t>& target) {
    Value* value = argument(node, name);
    const auto numbers = value ? statics.ints(value) : std::vector<int64_t>{0};
    if (numbers) target = numbers->size() == 1 ? std::vector(conv.dims, numbers->front()) : *numbers;
    return std::ssize(target) == conv.dims;
  };
  if (const auto padding = statics.get(argument(node, "padding")); padding && padding->isString())
    conv.paddingMode = padding->toStringRef();
  if (!read("stride", conv.stride) || !read("dilation", conv.dilation) ||
      !read("output_padding", conv.outputPadding) ||
      (conv.paddingMode.empty() && !read("padding", conv.padding))) {
    return std::nullopt;
  }

  Value* flag = argument(node, "transposed");
  const bool named = std::string_view(node->kind().toQualString()).starts_with("aten::conv_transpose");
  const auto transposed = flag ? statics.number(flag) : named;
  const auto groups = statics.number(argument(node, "groups"));
  if (!transposed || !groups || *groups < 1) return std::nullopt;
  conv.transposed = *transposed != 0;
  conv.batched = flag != nullptr;
  conv.groups = static_cast<int64_t>(*groups);
  conv.outputChannels = weight->size(0);
  conv.inputChannels = weight->size(1) * conv.groups;
  if (conv.transposed) std::swap(conv.inputChannels, conv.outputChannels);
  return conv;
}

Value* insertConv(Builder& builder, Value* input, Node* like, const Conv& conv) {
  std::vector<Operand> inputs{input,       like->input(1), like->input(2),
                              conv.stride, conv.padding,   conv.dilation};
  if (conv.batched) inputs.insert(inputs.end(), {false, conv.outputPadding});
  inputs.emplace_back(conv.groups);
  Value* result =
      builder.call(conv.batched ? "aten::convolution" : c10::str("aten::conv", conv.dims, "d"), inputs);
  return markGeneration(result, markedGeneration(like));
}

bool canBeProduct(Node* node, StaticValues& statics) {
  const auto conv = convOf(node, statics);
  return conv && conv->dims == 1 && !conv->transposed && conv->groups == 1 && conv->paddingMode.empty() &&
         !guardConv(node, statics);
}

Value* insertZeroPad(Builder& builder, Value* input, const std::vector<Margin>& margins) {
  std::vector<int64_t> amounts;  // last dimension first
  for (const Margin& margin : margins | std::views::reverse)
    amounts.insert(amounts.end(), {margin.before, margin.after});
  if (std::ranges::count(amounts, 0) == std::ssize(amounts)) return input;
  return builder.call("aten::constant_pad_nd", {input, amounts, 0});
}

}  // namespace jitquant
