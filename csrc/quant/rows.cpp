#include "quant/rows.h"

#include "ir/builder.h"
#include "ops/guards.h"

namespace jitquant {
namespace {

// A row with NaN or Inf goes in as zeros, and comes out as NaN by way of its own extremes.
constexpr const char* kStretch = R"(
def f(x: Tensor) -> Tuple[Tensor, Tensor, Tensor]:
    low = x.amin([-1], True)
    span = (x.amax([-1], True) - low).clamp(min=1e-30)
    return (x - low).div_(span).nan_to_num_(0.0, 0.0, 0.0), low, span
)";

}  // namespace

void stretchRows(Node* linear, const at::Tensor& weightSums, StaticValues& statics) {
  Builder before = Builder::before(linear);
  Node* parts = before.script(kStretch, {linear->input(0)})->node();
  Value *low = parts->input(1), *span = parts->input(2), *bias = linear->input(2);
  linear->replaceInput(0, parts->input(0));
  linear->replaceInput(2, before.constant(IValue()));

  Builder after = Builder::after(linear);
  interpose(linear->output(), [&] {
    Value* offsets = isNone(bias, statics)
                         ? after.call("aten::mul", {low, weightSums})
                         : after.call("aten::addcmul", {after.unwrap(bias), low, weightSums, 1});
    return after.call("aten::addcmul_", {offsets, linear->output(), span, 1});
  });
}

}  // namespace jitquant
