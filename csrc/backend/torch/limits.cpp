#include "backend/torch/limits.h"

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
  return std::nullopt;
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
  Value* size = argument(node, "kernel_size");
  if (engine != at::QEngine::QNNPACK || !size) return std::nullopt;
  if (opOf(node)->spatialDims == 3) return "the qnnpack engine has no 3-D pooling";
  const auto window = statics.ints(size);
  if (!window || c10::multiply_integers(*window) == 1)
    return "the qnnpack engine needs a window of several elements";
  Value* countsPadding = argument(node, "count_include_pad");
  if (countsPadding && statics.number(countsPadding) != 1)
    return "the qnnpack engine always counts the padding";
  return std::nullopt;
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
  switch (const Op& op = *opOf(node); op.family) {
    case Family::Conv:
      return limitConv(*convOf(node, statics), engine);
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

bool isOpenClamp(Node* node, StaticValues& statics) {
  const auto bounds = hasFamily(node, Family::Clamp) ? boundsOf(node, statics) : std::nullopt;
  return bounds && (std::isinf(bounds->low) || std::isinf(bounds->high));
}

bool hasInPlaceKernel(Node* node) {
  return !isAnyOf(node, {"aten::clamp_", "aten::relu6_", "aten::sigmoid_", "aten::tanh_"});
}

}  // namespace jitquant
