#include "ops/activation.h"

#include "ops/table.h"
#include "ops/traits.h"

namespace jitquant {
namespace {

constexpr int kSensitiveReach = 6;

bool isSensitiveUse(const Use& use) {
  return hasTrait(use.user, Trait::Divides) ? use.offset == 1 : hasTrait(use.user, Trait::MagnifiesError);
}

bool passesErrorOn(Node* node) {
  return hasRule(node, Rule::Exact) || hasRule(node, Rule::Scalar) || hasTrait(node, Trait::PassesError);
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
  if (op->family != Family::Clamp) return std::nullopt;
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

Bounds liveRangeOf(const Node* activation) {
  static const std::map<Symbol, Bounds> kRanges{
      {aten::silu, {.low = -10}},     {aten::silu_, {.low = -10}},     {aten::gelu, {.low = -4}},
      {aten::gelu_, {.low = -4}},     {aten::mish, {.low = -10}},      {aten::mish_, {.low = -10}},
      {aten::hardswish, {.low = -3}}, {aten::hardswish_, {.low = -3}}, {aten::hardsigmoid, {-3, 3}},
      {aten::hardsigmoid_, {-3, 3}}};
  const auto found = kRanges.find(activation->kind());
  return found == kRanges.end() ? Bounds() : found->second;
}

bool comesFromLayer(Value* value, const std::function<bool(Node*)>& isStatic) {
  Node* node = value->node();
  if (isStatic(node)) return true;
  const bool passes = hasRule(node, Rule::Exact) || hasFamily(node, Family::Clamp);
  return passes && !node->inputs().empty() && comesFromLayer(node->input(0), isStatic);
}

Node* fusedActivation(Node* node, StaticValues& statics) {
  const Op* op = opOf(node);
  Node* user = op && op->fusesClamp ? soleUser(node->output()) : nullptr;
  if (!user || user->owningBlock() != node->owningBlock()) return nullptr;
  const auto bounds = boundsOf(user, statics);
  if (!bounds || op->rule == Rule::Scalar) return bounds && bounds->isRelu() ? user : nullptr;
  // A bound that keeps values away from zero is an epsilon, which the int8 grid would round away.
  return bounds->low <= 0 && bounds->high >= 0 ? user : nullptr;
}

Value* fusedOutput(Node* node, StaticValues& statics) {
  Node* activation = fusedActivation(node, statics);
  return (activation ? activation : node)->output(0);
}

bool feedsSensitiveOp(Value* value) {
  return feedsSensitiveOp(value, kSensitiveReach);
}

}  // namespace jitquant
