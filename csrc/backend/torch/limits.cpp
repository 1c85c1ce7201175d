#include "backend/torch/limits.h"

#include "backend/torch/onednn.h"
#include "ops/activation.h"
#include "ops/conv.h"
#include "ops/guards.h"
#include "ops/table.h"

namespace jitquant {
namespace {

constexpr double kLargestFloat16 = 65504;

Reason limitConv(const Conv& conv, at::QEngine engine) {
  if (conv.dims == 3 && engine == at::QEngine::QNNPACK)
    return "the qnnpack engine has no 3-D convolution that can be saved";
  if (conv.transposed && engine == at::QEngine::ONEDNN)
    return "the onednn engine computes some transposed convolutions wrongly";
  for (size_t d = 0; !conv.transposed && d < conv.padding.size(); ++d) {
    const int64_t padding = conv.padding[d], dilation = conv.dilation[d],
                  span = dilation * (conv.window[d] - 1) + 1;
    const bool straddlesSmallInput = padding % dilation != 0 && 2 * padding + dilation > span;
    if (padding >= span || straddlesSmallInput)
      return "its window can miss the input altogether, which oneDNN computes wrongly";
  }
  const bool spreadsOneChannel = !conv.transposed && conv.inputChannels == conv.groups &&
                                 (conv.groups == 1 || conv.outputChannels > conv.groups);
  if (spreadsOneChannel && conv.dims == 3 && conv.padding[0] > 0)
    return "oneDNN computes it wrongly on a volume of one plane";
  if (spreadsOneChannel && conv.groups > 1 && conv.dims > 1 && conv.stride.back() > 1)
    return "oneDNN computes it wrongly if its result has one column";
  return !conv.transposed && engine == at::QEngine::ONEDNN ? whyOneDnnCannotRun(conv) : Reason();
}

Reason limitBag(Node* node, StaticValues& statics) {
  const auto mode = statics.number(argument(node, "mode"));
  if (mode != 0 && mode != 1) return "the int8 kernel can sum and average, but has no mode='max'";
  Value* padding = argument(node, "padding_idx");
  return isNone(padding, statics) || statics.number(padding) == -1 ? Reason()
                                                                   : "the int8 kernel has no padding_idx";
}

Reason limitBatchNorm(Node* node, StaticValues& statics) {
  const bool lacksOne =
      std::ranges::any_of(node->inputs().slice(1, 4), [&](Value* input) { return isNone(input, statics); });
  return lacksOne ? "the int8 kernel needs a weight, a bias and running statistics" : Reason();
}

Reason limitPool(Node* node, at::QEngine engine, StaticValues& statics) {
  const int64_t dims = opOf(node)->spatialDims;
  for (const char* name : {"kernel_size", "stride", "padding", "dilation"}) {
    const auto list = argument(node, name) ? statics.ints(argument(node, name)) : std::nullopt;
    if (list && !list->empty() && std::ssize(*list) != dims)
      return "the int8 kernel needs a number for each dimension";
  }
  if (engine != at::QEngine::QNNPACK || !argument(node, "kernel_size")) return std::nullopt;
  return dims == 3 ? "the qnnpack engine has no 3-D pooling" : whyPoolIsNotPortable(node, statics);
}

Reason limitFloat16(Node* node, at::QEngine engine, StaticValues& statics) {
  if (engine != at::QEngine::X86 && engine != at::QEngine::FBGEMM)
    return "only the x86 and fbgemm engines have float16 kernels";
  for (const Use& use : weightUses(node)) {
    const auto weight = statics.tensor(floatWeight(valueOf(use)));
    if (weight && largestMagnitude(*weight) > kLargestFloat16) return "its weight is too large for float16";
  }
  return std::nullopt;
}

}  // namespace

Reason exceedsKernelLimits(Node* node, const Format& format, at::QEngine engine, StaticValues& statics) {
  if (format.weights == WeightFormat::Float16) return limitFloat16(node, engine, statics);
  const bool choosesRanges =
      format.activations == ActivationMode::Dynamic || format.activations == ActivationMode::PerRow;
  if (choosesRanges && engine == at::QEngine::ONEDNN)
    return "the onednn engine's dynamic kernel gives wrong numbers when threads share it";
  switch (const Op& op = *opOf(node); op.family) {
    case Family::Conv:
      return choosesRanges ? Reason()
                           : limitConv(*convOf(node, statics), engine);  // if so, it runs as a product
    case Family::Bag:
      return limitBag(node, statics);
    case Family::BatchNorm:
      return limitBatchNorm(node, statics);
    case Family::Pool:
      return limitPool(node, engine, statics);
    case Family::Upsample:
      return op.spatialDims == 1 ? "only 2-D and 3-D upsampling have int8 kernels" : Reason();
    default:
      return std::nullopt;
  }
}

Reason whyPoolIsNotPortable(Node* pool, StaticValues& statics) {
  if (!argument(pool, "kernel_size")) return std::nullopt;
  // The largest number of a list, if it is known; `absent` if the op has no such argument.
  const auto largest = [&](const char* name, int64_t absent) -> std::optional<int64_t> {
    const auto list = argument(pool, name) ? statics.ints(argument(pool, name)) : std::vector{absent};
    return list && !list->empty() ? std::optional(std::ranges::max(*list)) : std::nullopt;
  };
  const auto window = largest("kernel_size", 1), dilation = largest("dilation", 1);
  if (!window || !dilation) return "its window is not constant";
  if (window == 1) return "the qnnpack engine needs a window of several elements";
  if (largest("padding", 0) == 0) return std::nullopt;
  if (dilation != 1) return "the qnnpack engine misplaces a dilated window in the padding";
  Value* countsPadding = argument(pool, "count_include_pad");
  return countsPadding && statics.number(countsPadding) != 1 ? "the qnnpack engine always counts the padding"
                                                             : Reason();
}

bool isOpenClamp(Node* node, StaticValues& statics) {
  const auto bounds = hasFamily(node, Family::Clamp) ? boundsOf(node, statics) : std::nullopt;
  return bounds && (std::isinf(bounds->low) || std::isinf(bounds->high));
}

bool hasInPlaceKernel(Node* node) {
  return !isAnyOf(node, {"aten::clamp_", "aten::relu6_", "aten::sigmoid_", "aten::tanh_"});
}

}  // namespace jitquant
