#include "ops/conv.h"
#include "transforms/speed/speed.h"

namespace jitquant {
namespace {

constexpr int64_t kMaxFloatOutputs = 8;

constexpr const char* kWindows = R"(
def f(x: Tensor, window: List[int], dilation: List[int], padding: List[int], stride: List[int]) -> Tensor:
    return torch.im2col(x.unsqueeze(-2), window, dilation, padding, stride)
)";

// BLAS takes few rows fastest with the weight stored this way round.
constexpr const char* kFloatProduct = R"(
def f(rows: Tensor, weight: Tensor, bias: Optional[Tensor]) -> Tensor:
    result = torch.linear(rows.flatten(0, -2), weight.t().contiguous().t(), bias)
    return result.view(rows.size()[:-1] + [weight.size(0)])
)";

void multiply(Layer& layer, const Conv& conv) {
  Node* node = layer.node;
  Builder builder = Builder::before(node);
  Value* windows = node->input(0);
  if (conv.window[0] > 1 || conv.stride[0] > 1 || conv.padding[0] > 0) {
    using Sizes = std::vector<int64_t>;
    windows = builder.script(kWindows, {windows, Sizes{1, conv.window[0]}, Sizes{1, conv.dilation[0]},
                                        Sizes{0, conv.padding[0]}, Sizes{1, conv.stride[0]}});
  }
  // Like the convolution, permute refuses an input without a batch dimension.
  Value* rows = conv.batched ? builder.call("aten::permute", {windows, std::vector<int64_t>{0, 2, 1}})
                             : builder.call("aten::transpose", {windows, -2, -1});
  Value* weight = builder.call("aten::flatten", {node->input(1), 1, -1});
  Value* product = !layer.has(Precision::Float)
                       ? builder.call("aten::linear", {rows, weight, node->input(2)})
                       : builder.script(kFloatProduct, {rows, weight, node->input(2)});
  node->output()->replaceAllUsesWith(builder.contiguous(builder.call("aten::transpose", {product, -2, -1})));
  layer.node = product->node();
  node->destroy();
}

}  // namespace

void multiplyShortConvs(Layers& layers, StaticValues& statics) {
  // The float uses of one weight go the same way, so that the file holds it once.
  std::unordered_map<size_t, int64_t> longestByWeight;
  std::vector<Layer*> candidates;
  for (Layer& layer : layers) {
    if (layer.has(Precision::Static) || layer.has(Precision::WeightOnly) ||
        !canBeProduct(layer.node, statics))
      continue;
    candidates.push_back(&layer);
    if (const auto length = layer.outputLength) {
      int64_t& longest = longestByWeight[*statics.identity(layer.node->input(1))];
      longest = std::max(longest, *length);
    }
  }
  for (Layer* layer : candidates) {
    const auto longest = longestByWeight.find(*statics.identity(layer->node->input(1)));
    const bool isShort = longest != longestByWeight.end() && longest->second <= kMaxFloatOutputs;
    if (isShort || layer->choosesRanges()) multiply(*layer, *convOf(layer->node, statics));
  }
}

}  // namespace jitquant
