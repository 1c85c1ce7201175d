#include "transforms/canonical/learned_qparams.h"

#include <torch/csrc/jit/runtime/operator.h>

#include "ir/builder.h"
#include "ops/activation.h"
#include "ops/table.h"

namespace jitquant {
namespace {

constexpr const char* kObservingOp = "aten::fused_moving_avg_obs_fake_quant";

bool roundsPerTensor(const Node* node) {
  return isAnyOf(
      node, {"aten::fake_quantize_per_tensor_affine", "aten::_fake_quantize_learnable_per_tensor_affine"});
}

bool isFakeQuantization(const Node* node) {
  return roundsPerTensor(node) || isAnyOf(node, {kObservingOp, "aten::fake_quantize_per_channel_affine",
                                                 "aten::_fake_quantize_learnable_per_channel_affine"});
}

// This op derives its qparams from its running range at each call, and writes them. A run on copies shows
// them.
void replaceObservingOp(Node* node, const Module& root) {
  torch::jit::Stack stack{IValue()};
  for (Value* input : node->inputs().slice(1)) {
    const auto value = storedValue(input, root);
    if (!value) return;
    stack.push_back(value->isTensor() ? value->toTensor().detach().clone() : *value);
  }
  const auto named = [&, given = stack](const char* name) {
    return given[*node->schema().argumentIndexWithName(name)];
  };
  if (!named("fake_quant_on").toTensor().any().item<bool>()) return replaceNode(node, node->input(0));
  if (!named("running_min").toTensor().isfinite().all().item<bool>() ||
      named("running_min").toTensor().numel() == 0) {
    fail(describePath(pathOf(node)),
         " is prepared for quantization-aware training, but has learned no range: train it, or save the "
         "float model");
  }
  const bool perChannel = named("per_row_fake_quant").toBool();
  const int64_t axis = named("ch_axis").toInt();
  std::vector<int64_t> shape(perChannel ? axis + 2 : 1, 1);
  if (perChannel) shape[axis] = named("running_min").toTensor().numel();
  stack[0] = at::zeros(shape);
  named("observer_on").toTensor().zero_();
  node->getOperation()(stack);

  std::vector<Operand> inputs{node->input(0), named("scale"), named("zero_point")};
  if (perChannel) inputs.emplace_back(axis);
  inputs.insert(inputs.end(), {named("quant_min"), named("quant_max")});
  replaceNode(node, Builder::before(node).call(perChannel ? "aten::fake_quantize_per_channel_affine"
                                                          : "aten::fake_quantize_per_tensor_affine",
                                               inputs));
}

std::optional<double> soleNumber(Value* value, StaticValues& statics) {
  const auto tensor = statics.tensor(value);
  return tensor && tensor->numel() == 1 ? tensor->item<double>() : statics.number(value);
}

}  // namespace

bool LearnedRanges::replaceFakeQuantization(Program& program) {
  for (Method& method : program.methods) {
    for (Node* node : allNodes(*method.graph)) {
      found_ |= isFakeQuantization(node);
      if (is(node, kObservingOp)) replaceObservingOp(node, program.source);
    }
  }
  if (!found_) return false;
  StaticValues statics(program);
  for (Method& method : program.methods) {
    for (Node* node : allNodes(*method.graph)) {
      if (roundsPerTensor(node) && !statics.isStatic(node->input(0))) replace(node, statics);
    }
  }
  return true;
}

void LearnedRanges::replace(Node* node, StaticValues& statics) {
  const auto scale = soleNumber(node->input(1), statics), zeroPoint = soleNumber(node->input(2), statics);
  const auto least = statics.number(node->input(3)), most = statics.number(node->input(4));
  // With fewer than 7 bits, the rounding itself is part of what the model computes.
  if (!scale || !zeroPoint || !least || !most || *scale <= 0 || *most - *least > UInt8QParams::kQMax ||
      *most - *least < UInt8QParams::kQMax / 2 - 1)
    return;
  const double zero = std::clamp(std::nearbyint(*zeroPoint), *least, *most);
  Bounds bounds{(*least - zero) * *scale, (*most - zero) * *scale};

  // A layer takes in one clamp, so a ReLU before this one becomes part of it.
  Value* input = node->input(0);
  Node* before = input->node();
  const auto inner =
      soleUser(input) && soleDataUser(before->inputs().empty() ? input : before->input(0)) == before
          ? boundsOf(before, statics)
          : std::nullopt;
  const bool merges = inner && inner->low <= 0 && inner->high >= 0 &&
                      (!isInPlace(before) || hasRule(before->input(0)->node(), Rule::Weighted) ||
                       hasRule(before->input(0)->node(), Rule::Observed));
  if (merges) {
    bounds = {std::max(bounds.low, inner->low), std::min(bounds.high, inner->high)};
    input = before->input(0);
  }
  Value* clamped = Builder::before(node).call("aten::hardtanh", {input, bounds.low, bounds.high});
  byValue_[{node->owningGraph(), clamped->unique()}] = {{*scale, static_cast<int64_t>(zero - *least)},
                                                        static_cast<int64_t>(*most - *least)};
  replaceNode(node, clamped);
  if (merges) before->destroy();
}

std::optional<LearnedQParams> LearnedRanges::of(Value* value) const {
  for (;; value = value->node()->input(0)) {
    if (const auto found = byValue_.find({value->owningGraph(), value->unique()}); found != byValue_.end())
      return found->second;
    Node* node = value->node();
    // As in torch's own conversion, pools and clamps keep a tensor's qparams.
    const bool keepsQParams = hasRule(node, Rule::Exact) || hasRule(node, Rule::Inherit);
    if (!found_ || !keepsQParams || node->inputs().empty() || !isTensor(node->input(0))) return std::nullopt;
  }
}

}  // namespace jitquant
