#include "backend/torch/transposed.h"

#include "quant/pairs.h"

namespace jitquant {
namespace {

// The same weights, with a zero point that oneDNN does not take. It moves them away from their larger end. At
// the other end a weight may lose a step: to stay in int8, or if two that summed to at most 128 would no
// longer.
constexpr const char* kWithZeroPoint = R"(
def f(weight: Tensor) -> Tensor:
    levels = weight.int_repr().to(3)
    shift = int(weight.q_zero_point() == 0) * (1 - 2 * int(int(levels.max() + levels.min()) > 0))
    largest = (levels * shift).flatten().topk(min(levels.numel(), 2))[0]
    limit = min(max(127 - int(largest[-1]), 64) + 127 * int(int(largest.sum()) > 128), 127)
    excess = (levels * shift + 1 - limit).clamp(min=0)
    return torch._make_per_tensor_quantized_tensor((levels + shift - excess * shift).to(1), weight.q_scale(),
                                                   weight.q_zero_point() + shift)
)";

}  // namespace

bool reachesDirectKernel(const Conv& conv) {
  return conv.transposed && conv.dims == 2 && conv.groups == 1 && conv.window[0] == 2 &&
         conv.inputChannels % 8 == 0 && conv.outputChannels % 8 == 0 &&
         conv.padding == std::vector<int64_t>{0, 0};
}

bool mayReachFaultyOneDnnKernel(const Conv& conv) {
  return conv.transposed && std::ranges::count(conv.outputPadding, 0) == conv.dims &&
         (conv.inputChannels != conv.outputChannels || conv.stride[0] > conv.window[0]);
}

std::pair<Value*, Value*> safeTransposedOperands(Builder& builder, const RoundedWeight& rounded, Value* bias,
                                                 const Conv& conv, StaticValues& statics) {
  Value* weight = rounded.original;
  if (reachesDirectKernel(conv)) {
    weight = builder.call("aten::constant_pad_nd", {weight, std::vector<int64_t>{0, 0, 0, 0, 0, 1}, 0});
    if (!statics.get(bias)->isNone()) {
      bias = builder.call("aten::constant_pad_nd", {builder.unwrap(bias), std::vector<int64_t>{0, 1}, 0});
    }
  }
  return {builder.script(kWithZeroPoint, {insertQuantize(builder, weight, rounded.qparams)}), bias};
}

}  // namespace jitquant
