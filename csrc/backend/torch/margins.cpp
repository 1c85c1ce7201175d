#include "backend/torch/margins.h"

namespace jitquant {
namespace {

// Padding a quantized tensor directly goes through float, and takes three times as long.
constexpr const char* kPad = R"(
def f(q: Tensor, amounts: List[int]) -> Tensor:
    padded = torch.constant_pad_nd(q.int_repr(), amounts, q.q_zero_point())
    return torch._make_per_tensor_quantized_tensor(padded, q.q_scale(), q.q_zero_point())
)";

constexpr const char* kCrop = R"(
def f(y: Tensor, x: Tensor, dim: int, slack: int, stride: int) -> Tensor:
    return y.narrow(dim, 0, (x.size(dim) + slack) // stride + 1)
)";

}  // namespace

Value* insertQuantizedPad(Builder& builder, Value* quantized, const Operand& amounts) {
  return builder.script(kPad, {quantized, amounts});
}

Value* insertCrop(Builder& builder, Value* result, Value* input, int64_t dim, int64_t slack, int64_t stride) {
  return builder.script(kCrop, {result, input, dim, slack, stride});
}

}  // namespace jitquant
