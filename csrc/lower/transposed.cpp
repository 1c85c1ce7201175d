#include "lower/transposed.h"

#include "ops/guards.h"
#include "qdq/pairs.h"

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

bool reachesFaultyOneDnnKernel(const Conv& conv) {
  const bool chosen =
      engineIs(at::QEngine::X86) && hasVnni() && std::ranges::count(conv.outputPadding, 0) == conv.dims;
  return conv.transposed && chosen &&
         (conv.inputChannels != conv.outputChannels || conv.stride[0] > conv.window[0]);
}

std::pair<Value*, Value*> safeTransposedOperands(Builder& builder, Node* node, const Conv& conv,
                                                 StaticValues& statics) {
  Node* quantize = pairQuantize(node->input(1));
  Value* weight = quantize->input(0);
  Value* bias = node->input(2);
  if (reachesDirectKernel(conv)) {
    weight = builder.call("aten::constant_pad_nd", {weight, std::vector<int64_t>{0, 0, 0, 0, 0, 1}, 0});
    if (!statics.get(bias)->isNone()) {
      bias = builder.call("aten::constant_pad_nd", {builder.unwrap(bias), std::vector<int64_t>{0, 1}, 0});
    }
  }
  // The same weights, with a zero point that oneDNN does not take.
  Value* zeroPoint = builder.script("def f(zero_point: int):\n    return zero_point + int(zero_point == 0)",
                                    {quantize->input(2)});
  return {insertQuantize(builder, weight, {quantize->input(1), zeroPoint, nullptr, quantize->input(3)}),
          bias};
}

}  // namespace jitquant
