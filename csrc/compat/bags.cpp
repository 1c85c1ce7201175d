#include "compat/bags.h"

#include "backend/torch/bags.h"

namespace jitquant {
namespace {

using torch::jit::constant_as;

// F.embedding_bag(input, weight, offsets, max_norm, norm_type, scale_grad_by_freq, mode, sparse,
//                 per_sample_weights, include_last_offset, padding_idx), after the function itself.
std::optional<BagCall> readFunctionCall(Builder& builder, Node* call) {
  const auto mode = constant_as<std::string>(call->input(7));
  const bool pads = call->inputs().size() > 11 && !call->input(11)->mustBeNone();
  if ((mode != "sum" && mode != "mean") || pads || !call->input(4)->mustBeNone()) return std::nullopt;
  Value* includesLast = call->input(10);
  if (constant_as<bool>(includesLast) != false) {  // which 2-D indices, one bag a row, overrule
    includesLast =
        builder.script("def f(flag: bool, indices: Tensor):\n    return flag & (indices.dim() == 1)",
                       {includesLast, call->input(1)});
  }
  return BagCall{call->input(1), call->input(3), call->input(9), includesLast, mode == "mean"};
}

std::optional<BagCall> readOp(Node* node) {
  const auto mode = constant_as<int64_t>(node->input(4));
  Value* padding = argument(node, "padding_idx");
  const bool pads = padding && !padding->mustBeNone() && constant_as<int64_t>(padding) != -1;
  if ((mode != 0 && mode != 1) || pads || std::ranges::any_of(node->outputs().slice(1), &Value::hasUses))
    return std::nullopt;
  return BagCall{node->input(1), node->input(2), node->input(6), node->input(7), mode == 1};
}

}  // namespace

void replaceBag(const Use& use, Value* table, int bits) {
  Node* node = use.user;
  Builder builder = Builder::before(node);
  std::optional<BagCall> call;
  if (callsFunction(node, "torch.nn.functional.embedding_bag") && use.offset == 2)
    call = readFunctionCall(builder, node);
  if (is(node, "aten::embedding_bag") && use.offset == 0) call = readOp(node);
  if (!call) return;
  node->output(0)->replaceAllUsesWith(
      insertBag(builder, bagKernel(bits, true), insertRowwisePack(builder, table, bits), *call));
  node->destroy();
}

}  // namespace jitquant
