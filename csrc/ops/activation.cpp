#include "ops/activation.h"

#include "ops/table.h"

namespace jitquant {
namespace {

constexpr int kSensitiveReach = 6;

bool isSensitiveUse(const Use& use) {
  if (isAnyOf(use.user, {"aten::div", "aten::div_", "aten::true_divide"})) return use.offset == 1;
  return isAnyOf(use.user,
                 {"aten::softmax", "aten::log_softmax", "aten::_softmax", "aten::logsumexp", "aten::log",
                  "aten::log_", "aten::log2", "aten::log10", "aten::logit", "aten::sqrt", "aten::sqrt_",
                  "aten::rsqrt", "aten::rsqrt_", "aten::reciprocal", "aten::scaled_dot_product_attention"});
}

bool passesErrorOn(Node* node) {
  return hasRule(node, Rule::Exact) || hasRule(node, Rule::Scalar) ||
         isAnyOf(node,
                 {"aten::to", "aten::type_as", "aten::div", "aten::div_", "aten::sub", "aten::rsub",
                  "aten::neg", "aten::masked_fill", "aten::masked_fill_", "aten::where", "aten::expand"});
}

bool feedsSensitiveOp(Value* value, int reach) {
  return reach > 0 && std::ranges::any_of(value->uses(), [&](const Use& use) {
           if (isSensitiveUse(use)) return true;
           if (Value* output = branchOutputOf(use)) return feedsSensitiveOp(output, reach - 1);
           // A mask is often added to scores that already had a bias added.
           const bool isSum = reach == kSensitiveReach && isAnyOf(use.user, {"aten::add", "aten::add_"});
           return (isSum || passesErrorOn(use.user)) && !use.user->outputs().empty() &&
                  feedsSensitiveOp(use.user->output(0), reach - 1);
         });
}

}  // namespace

std::optional<Bounds> boundsOf(Node* node, StaticValues& statics) {
  const Op* op = opOf(node);
  if (!op) return std::nullopt;
  if (op->schema == "aten::relu") return Bounds{.low = 0};
  if (op->schema == "aten::relu6") return Bounds{0, 6};
  if (op->schema != "aten::hardtanh" && op->schema != "aten::clamp") return std::nullopt;
  Bounds bounds;
  for (const auto& [input, bound] :
       {std::pair{node->input(1), &bounds.low}, {node->input(2), &bounds.high}}) {
    if (input->mustBeNone()) continue;
    const auto number = statics.isLate(input) ? std::nullopt : statics.number(input);
    if (!number) return std::nullopt;
    *bound = *number;
  }
  return bounds;
}

Node* fusedActivation(Node* node, StaticValues& statics) {
  const Op* op = opOf(node);
  Node* user = op && op->fusesRelu ? soleUser(node->output()) : nullptr;
  if (!user || user->owningBlock() != node->owningBlock()) return nullptr;
  const auto bounds = boundsOf(user, statics);
  if (!bounds || op->rule == Rule::Scalar) return bounds && bounds->isRelu() ? user : nullptr;
  // A bound that keeps values away from zero is an epsilon, which the int8 grid would round away.
  return bounds->low <= 0 && bounds->high >= 0 ? user : nullptr;
}

bool feedsSensitiveOp(Value* value) {
  return feedsSensitiveOp(value, kSensitiveReach);
}

}  // namespace jitquant
