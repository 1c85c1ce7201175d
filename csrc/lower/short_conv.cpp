#include "lower/short_conv.h"

#include "ops/conv.h"

namespace jitquant {
namespace {

constexpr int64_t kMostOutputs = 8;

constexpr const char* kProduct = R"(
def f(x: Tensor, weight: Tensor, bias: Optional[Tensor], window: int, stride: int) -> Tensor:
    columns = x.unfold(-1, window, stride).transpose(-3, -2).flatten(-2).contiguous()
    return torch.linear(columns, weight.flatten(1), bias).transpose(-2, -1).contiguous()
)";

}  // namespace

void multiplyShortFloatConvs(Layers& layers, const Calibration& calibration, StaticValues& statics) {
  for (Layer& layer : layers) {
    Node* node = layer.node;
    const auto conv =
        layer.has(Precision::Float) && !layer.probes.empty() ? convOf(node, statics) : std::nullopt;
    if (!conv || conv->dims != 1 || conv->transposed || conv->groups != 1 || conv->dilation[0] != 1) continue;
    const auto output = calibration.channelMeans(layer.probes.back(), 3);
    if (!output || output->extent[0] > kMostOutputs) continue;
    Builder builder = Builder::before(node);
    Value* input = node->input(0);
    if (conv->padding[0] > 0)
      input = builder.call("aten::constant_pad_nd", {input, std::vector(2, conv->padding[0]), 0});
    Value* result =
        builder.script(kProduct, {input, node->input(1), node->input(2), conv->window[0], conv->stride[0]});
    node->output()->replaceAllUsesWith(result);
    layer.node = result->node();
    node->destroy();
  }
}

}  // namespace jitquant
