#include "backend/torch/transposed.h"

#include "backend/torch/onednn.h"
#include "quant/pairs.h"

namespace jitquant {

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
  return {withOneZeroPoint(builder, insertQuantize(builder, weight, rounded.qparams)), bias};
}

}  // namespace jitquant
