#include "backend/torch/transposed.h"

#include "quant/pairs.h"

namespace jitquant {
namespace {

bool hasVnni() {
#if defined(__x86_64__) && defined(__GNUC__)
  return __builtin_cpu_supports("avx512vnni");
#else
  return false;
#endif
}

}  // namespace

bool reachesDirectKernel(const Conv& conv) {
  return conv.transposed && conv.dims == 2 && conv.groups == 1 && conv.window[0] == 2 &&
         conv.inputChannels % 8 == 0 && conv.outputChannels % 8 == 0 &&
         conv.padding == std::vector<int64_t>{0, 0};
}

bool reachesFaultyOneDnnKernel(const Conv& conv, at::QEngine engine) {
  const bool chosen =
      engine == at::QEngine::X86 && hasVnni() && std::ranges::count(conv.outputPadding, 0) == conv.dims;
  return conv.transposed && chosen &&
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
  // The same weights, with a zero point that oneDNN does not take.
  QParamValues qparams = rounded.qparams;
  qparams.zeroPoint = builder.script("def f(zero_point: int):\n    return zero_point + int(zero_point == 0)",
                                     {qparams.zeroPoint});
  return {insertQuantize(builder, weight, qparams), bias};
}

}  // namespace jitquant
