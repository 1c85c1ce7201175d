#include "backend/torch/per_row_convs.h"

#include "backend/torch/layout.h"
#include "ops/conv.h"
#include "ops/table.h"
#include "ops/traits.h"

namespace jitquant {
namespace {

// Like a convolution that needs a batch dimension, permute refuses an input without one.
Value* moveChannelsLast(Builder& builder, Value* tensor, int64_t dims, bool isBatched) {
  if (!isBatched) return builder.call("aten::movedim", {tensor, -dims - 1, -1});
  std::vector<int64_t> order(dims + 2, 0);
  std::iota(order.begin() + 1, order.end(), 2);
  order.back() = 1;
  return builder.call("aten::permute", {tensor, order});
}

Value* insertIm2col(Builder& builder, Value* input, const Conv& conv) {
  std::vector<Margin> margins;
  for (const int64_t padding : conv.padding) margins.push_back({padding, padding});
  std::vector<Value*> taps{
      moveChannelsLast(builder, insertZeroPad(builder, input, margins), conv.dims, conv.batched)};
  for (int64_t d = 0; d < conv.dims; ++d) {
    if (conv.window[d] == 1 && conv.stride[d] == 1) continue;
    for (Value* whole : std::exchange(taps, {})) {
      for (int64_t tap = 0; tap < conv.window[d]; ++tap) {
        const int64_t after = (conv.window[d] - 1 - tap) * conv.dilation[d];
        taps.push_back(builder.call("aten::slice", {whole, d - conv.dims - 1, tap * conv.dilation[d],
                                                    after > 0 ? IValue(-after) : IValue(), conv.stride[d]}));
      }
    }
  }
  return taps.size() == 1 ? taps[0]
                          : builder.call("aten::cat", {builder.list(c10::TensorType::get(), taps), -1});
}

// Returns the result, which is NHWC.
Value* multiplyRows(Layer& layer, const Conv& conv) {
  Node* node = layer.node;
  Builder builder = Builder::before(node);
  Value* weight =
      builder.call("aten::flatten", {moveChannelsLast(builder, node->input(1), conv.dims, true), 1, -1});
  Value* product = builder.call("aten::linear", {insertIm2col(builder, node->input(0), conv),
                                                 builder.contiguous(weight), node->input(2)});
  Value* result = builder.call("aten::movedim", {product, -1, -conv.dims - 1});
  node->output()->replaceAllUsesWith(result);
  layer.node = product->node();
  node->destroy();
  return result;
}

}  // namespace

void multiplyPerRowConvs(Layers& layers, StaticValues& statics) {
  std::map<Graph*, std::vector<Layer*>> byGraph;
  for (Layer& layer : layers) {
    if (layer.node && layer.has(Precision::PerRow) && hasFamily(layer.node, Family::Conv))
      byGraph[layer.node->owningGraph()].push_back(&layer);
  }
  for (const auto& [graph, convs] : byGraph) {
    const bool seesLayout = codeSeesLayout(*graph, Aliasing(*graph));
    std::unordered_set<Node*> channelsLast;
    for (Layer* layer : convs) {
      Value* result = multiplyRows(*layer, *convOf(layer->node, statics));
      if (seesLayout) {
        interpose(result, [&] { return Builder::after(result->node()).contiguous(result); });
      } else {
        channelsLast.insert(result->node());
      }
    }
    protectViews(*graph, Aliasing(*graph));
    makeResultsContiguous(*graph, [&](Node* node) { return channelsLast.contains(node); });
  }
}

}  // namespace jitquant
