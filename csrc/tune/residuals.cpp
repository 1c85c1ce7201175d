// The fused kernel throws under another engine, and crashes on weights that another engine has packed. A file
// does not record its engine, so each call asks, and the two plain kernels stay in a branch.
#include "lower/batch.h"
#include "lower/kernels.h"
#include "ops/guards.h"
#include "tune/tune.h"

namespace jitquant {
namespace {

// Asking costs what fusing saves on 1.5 million values, and later sums are smaller than the first.
constexpr const char* kWorthFusing = R"(
def f(addend: Tensor, sums: int) -> bool:
    return addend.numel() * sums >= 4000000
)";

constexpr const char* kFits = R"(
def f(allowed: bool, x: Tensor, addend: Tensor, channels: int, slack: List[int], stride: List[int]) -> bool:
    return allowed and x.dim() == 4 and addend.numel() > 0 and addend.size() == [
        x.size(0), channels, (x.size(2) + slack[0]) // stride[0] + 1, (x.size(3) + slack[1]) // stride[1] + 1]
)";

struct Residual {
  Node* conv;
  Node* batchCheck;  // between the two, if any
  Node* add;
  Value* addend;

  Node* packing() const { return conv->input(1)->node(); }
};

std::optional<Residual> findResidual(Node* add, size_t side, StaticValues& statics) {
  Value* operand = add->input(side);
  Value* result = beforeBatchRemoval(operand);
  Node* conv = result->node();
  if (!soleUser(operand) || !is(conv, "quantized::conv2d") || conv->owningBlock() != add->owningBlock())
    return std::nullopt;
  Node* check = result == operand ? nullptr : operand->node();
  const Residual found{conv, check, add, add->input(1 - side)};
  return statics.number(argument(found.packing(), "groups")) == 1 ? std::optional(found) : std::nullopt;
}

// Only oneDNN's linear kernel merges the leading dimensions of an empty input. That input derives from the
// model's, so that freezing cannot fix the answer.
Value* isOneDnn(Builder& builder, Value* input) {
  Value* empty =
      builder.script("def f(x: Tensor):\n    return torch.zeros([min(x.dim(), 0), 1, 1], dtype=6)", {input});
  const auto mergesDimensions = [&](Value* weight) {
    Value* rounded = builder.call("aten::quantize_per_tensor", {weight, 1.0, 0, at::kQInt8});
    Value* packed = builder.call("quantized::linear_prepack", {rounded, IValue()},
                                 packedType("quantized.LinearPackedParamsBase"));
    return builder.script("def f(y: Tensor):\n    return y.dim() == 2",
                          {builder.call("quantized::linear_dynamic", {empty, packed, false})});
  };
  Value* atLoad = mergesDimensions(builder.constant(at::ones({1, 1})));
  Value* now = mergesDimensions(builder.script("def f(x: Tensor):\n    return x.new_ones([1, 1])", {empty}));
  return builder.call("aten::__and__", {atLoad, now}, c10::BoolType::get());
}

Value* fits(Builder& builder, Value* allowed, const Residual& residual, StaticValues& statics) {
  const auto pair = [&](const char* name) { return *statics.ints(argument(residual.packing(), name)); };
  const auto sizes = statics.tensor(residual.packing()->input(0))->sizes().vec();
  std::vector<int64_t> slack;
  for (size_t d : {0, 1})
    slack.push_back(2 * pair("padding")[d] - pair("dilation")[d] * (sizes[d + 2] - 1) - 1);
  return builder.script(kFits,
                        {allowed, residual.conv->input(0), residual.addend, sizes[0], slack, pair("stride")});
}

void fuse(Builder& builder, Value* condition, const Residual& residual) {
  Node *conv = residual.conv, *add = residual.add;
  std::vector<Node*> steps{conv, residual.batchCheck, add};
  std::erase(steps, nullptr);
  builder.bypass(steps, condition, [&](Builder& arm) {
    // The kernel overwrites its addend, and its schema does not say so.
    Value* copy = arm.call("aten::clone", {residual.addend, c10::MemoryFormat::ChannelsLast});
    return arm.call(is(add, "quantized::add") ? "quantized::conv2d_add" : "quantized::conv2d_add_relu",
                    {conv->input(0), copy, conv->input(1), add->input(2), add->input(3)});
  });
}

}  // namespace

void fuseResiduals(Graph& graph, StaticValues& statics) {
  if (!engineIs(at::QEngine::ONEDNN)) return;
  std::vector<std::pair<Node*, size_t>> sums;
  for (Node* node : graph.nodes()) {
    if (!isAnyOf(node, {"quantized::add", "quantized::add_relu"})) continue;
    const size_t side = findResidual(node, 0, statics) ? 0 : 1;
    if (findResidual(node, side, statics)) sums.emplace_back(node, side);
  }
  Value* allowed = nullptr;
  for (const auto& [add, side] : sums) {
    const Residual residual = *findResidual(add, side, statics);
    Builder builder = Builder::after(add);
    if (!allowed) {
      allowed = builder.select(
          builder.script(kWorthFusing, {residual.addend, std::ssize(sums)}),
          [&](Builder& arm) { return isOneDnn(arm, residual.addend); },
          [](Builder& arm) { return arm.constant(false); });
    }
    fuse(builder, fits(builder, allowed, residual, statics), residual);
  }
}

}  // namespace jitquant
