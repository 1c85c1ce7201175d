#include "backend/native/activations.h"

#include "ops/table.h"

namespace jitquant {
namespace {

constexpr size_t kMostFormulaNodes = 12;

bool isFormulaStep(Node* node) {
  static const std::set<std::string_view> kSteps{
      "aten::add",   "aten::sub",   "aten::mul",      "aten::div",        "aten::neg",  "aten::pow",
      "aten::erf",   "aten::tanh",  "aten::sigmoid",  "aten::silu",       "aten::gelu", "aten::hardswish",
      "aten::relu6", "aten::clamp", "aten::hardtanh", "aten::hardsigmoid"};
  return kSteps.contains(functionalName(node)) && node->maybeSchema() && node->outputs().size() == 1 &&
         !argument(node, "out");
}

// Dense where the activations bend, and far enough out to meet any bound.
const at::Tensor& probePoints() {
  static const at::Tensor points =
      at::cat({at::linspace(-8, 8, 161), at::logspace(1, 12, 23), -at::logspace(1, 12, 23)}).to(at::kFloat);
  return points;
}

std::optional<runtime::Activation> activationWith(const at::Tensor& results) {
  using enum runtime::Activation;
  const at::Tensor& x = probePoints();
  static const std::vector<std::pair<runtime::Activation, at::Tensor>> kKnown{
      {Silu, at::silu(x)},
      {Gelu, at::gelu(x)},
      {GeluTanh, at::gelu(x, "tanh")},
      {Hardswish, at::hardswish(x)},
      {Hardsigmoid, at::hardsigmoid(x)},
      {Sigmoid, at::sigmoid(x)},
      {Tanh, at::tanh(x)}};
  for (const auto& [kind, wanted] : kKnown) {
    if (results.scalar_type() == at::kFloat && at::allclose(results, wanted, 1e-5, 1e-5)) return kind;
  }
  return std::nullopt;
}

// A formula of `input` and of constants, which is run on the probe points as it grows.
class Formula {
 public:
  Formula(Value* input, NativeGraph& native)
      : input_(input), native_(native), values_{{input, probePoints().clone()}} {}

  // Takes in the next node that reads one of its values. False if that is no step of a formula.
  bool grow() {
    Node* next = nullptr;
    for (Node* reader : readers()) {
      if (reader->owningBlock() != input_->node()->owningBlock() || !isFormulaStep(reader)) return false;
      if (!next || reader->isBefore(next)) next = reader;
    }
    if (!next || nodes.size() == kMostFormulaNodes) return false;
    torch::jit::Stack stack;
    for (Value* operand : next->inputs()) {
      const auto known = values_.contains(operand) ? std::optional(values_.at(operand)) : constantOf(operand);
      if (!known || (isInPlace(next) && !values_.contains(next->input(0)))) return false;
      stack.push_back(*known);
    }
    try {
      const at::NoGradGuard noGrad;
      next->getOperation()(stack);
    } catch (const c10::Error&) {
      return false;  // the model raises there too
    }
    values_[next->output()] = stack[0];
    nodes.push_back(next);
    return true;
  }

  // If nothing else reads the values on the way to it.
  std::optional<runtime::Activation> activation() const {
    for (Value* value : std::views::keys(values_)) {
      if (value != nodes.back()->output() && (native_.aliasing.isPinned(value) || !readersOf(value).empty()))
        return std::nullopt;
    }
    return activationWith(values_.at(nodes.back()->output()).toTensor());
  }

  std::vector<Node*> nodes;

 private:
  std::optional<IValue> constantOf(Value* operand) const {
    const bool isUsable = !native_.statics.isLate(operand) && (!isTensor(operand) || native_.number(operand));
    return isUsable ? native_.statics.get(operand) : std::nullopt;
  }

  std::vector<Node*> readersOf(Value* value) const {
    std::vector<Node*> found;
    for (const Use& use : value->uses()) {
      if (std::ranges::count(nodes, use.user) == 0 && !(value == input_ && hasRule(use.user, Rule::Metadata)))
        found.push_back(use.user);
    }
    return found;
  }

  std::vector<Node*> readers() const {
    std::vector<Node*> found;
    for (Value* value : std::views::keys(values_))
      std::ranges::copy(readersOf(value), std::back_inserter(found));
    return found;
  }

  Value* input_;
  NativeGraph& native_;
  std::unordered_map<Value*, IValue> values_;
};

}  // namespace

std::optional<FoundActivation> findActivation(Value* value, NativeGraph& native) {
  if (native.aliasing.isPinned(value)) return std::nullopt;
  if (Node* reader = soleDataUser(value)) {
    if (const auto bounds = boundsOf(reader, native.statics); bounds && bounds->low <= bounds->high)
      return FoundActivation{runtime::Activation::Clamp, bounds->low, bounds->high, {reader}};
    if (const auto slope =
            functionalName(reader) == "aten::leaky_relu" ? native.number(reader->input(1)) : std::nullopt)
      return FoundActivation{runtime::Activation::LeakyRelu, *slope, 0, {reader}};
  }
  for (Formula formula(value, native); formula.grow();) {
    if (const auto kind = formula.activation()) return FoundActivation{*kind, 0, 0, formula.nodes};
  }
  return std::nullopt;
}

}  // namespace jitquant
