#include "backend/torch/bags.h"

namespace jitquant {
namespace {

constexpr const char* kContiguousOrNone = R"(
def f(tensor: Optional[Tensor]) -> Optional[Tensor]:
    return None if tensor is None else tensor.contiguous()
)";

constexpr const char* kMean = R"(
def f(sums: Tensor, indices: Tensor, offsets: Optional[Tensor], includes_last: bool) -> Tensor:
    if offsets is None:
        result = sums / max(indices.size(-1), 1)
    else:
        edges = offsets if includes_last else torch.constant_pad_nd(offsets, [0, 1], indices.numel())
        result = sums / (edges[1:] - edges[:-1]).clamp(min=1).unsqueeze(1)
    return result
)";

Value* contiguous(Builder& builder, Value* value) {
  if (value->mustBeNone()) return value;
  return isTensor(value) ? builder.contiguous(value) : builder.script(kContiguousOrNone, {value});
}

}  // namespace

Value* insertRowwisePack(Builder& builder, Value* table, int bits) {
  constexpr int64_t kBins = 200;
  constexpr double kRatio = 0.16;
  return bits == 4 ? builder.call("quantized::embedding_bag_4bit_prepack", {table, false, kBins, kRatio})
                   : builder.call("quantized::embedding_bag_byte_prepack", {table});
}

std::string bagKernel(int bits, bool rowwise) {
  return c10::str("quantized::embedding_bag_", bits == 4 ? "4bit" : "byte",
                  rowwise ? "_rowwise_offsets" : "");
}

Value* insertBag(Builder& builder, const std::string& kernel, Value* packed, const BagCall& call) {
  Value* sums = builder.call(
      kernel, {packed, contiguous(builder, call.indices), contiguous(builder, call.offsets), false, 0, false,
               contiguous(builder, call.sampleWeights), IValue(), call.includesLastOffset});
  return call.mean ? builder.script(kMean, {sums, call.indices, call.offsets, call.includesLastOffset})
                   : sums;
}

}  // namespace jitquant
