// Finds the activation that alone reads an op's result. A formula of several steps is recognised by its
// float64 values at sample points, so that its spelling does not matter. One that differs by more than
// float32 rounds is left for raisePointwise.
#include "ops/activation.h"

#include "backend/native/passes/passes.h"
#include "ops/table.h"
#include "ops/traits.h"

namespace jitquant::native {
namespace {

// Above the steps of the longest spelling, that of GELU by tanh.
constexpr size_t kMaxFormulaNodes = 12;

struct FoundActivation {
  Activation activation;
  std::vector<Node*> nodes;  // in program order; only the last one's result is read elsewhere
};

bool isFormulaStep(Node* node) {
  return hasTrait(node, Trait::Pointwise) && node->maybeSchema() && node->outputs().size() == 1 &&
         !argument(node, "out");
}

// Dense where the activations bend, and far enough out to meet any bound.
const at::Tensor& samplePoints() {
  static const at::Tensor points =
      at::cat({at::linspace(-8, 8, 161), at::logspace(-30, 30, 121), -at::logspace(-30, 30, 121)})
          .to(at::kDouble);
  return points;
}

std::optional<runtime::Activation> activationWith(const at::Tensor& results) {
  using enum runtime::Activation;
  const at::Tensor& x = samplePoints();
  static const std::vector<std::pair<runtime::Activation, at::Tensor>> kKnown{
      {Silu, at::silu(x)},
      {Gelu, at::gelu(x)},
      {GeluTanh, at::gelu(x, "tanh")},
      {Hardswish, at::hardswish(x)},
      {Hardsigmoid, at::hardsigmoid(x)},
      {Sigmoid, at::sigmoid(x)},
      {Tanh, at::tanh(x)}};
  for (const auto& [kind, wanted] : kKnown) {
    if (results.scalar_type() != at::kDouble || results.sizes() != x.sizes()) break;
    // The absolute part is for sums that cancel, as 1 + erf(x) does. An epsilon that keeps a result off 0 or
    // 1 is not lost in it, since those values must be met exactly.
    const at::Tensor tolerance = (2e-6 * wanted.abs() + 1e-12).masked_fill((wanted == 0) | (wanted == 1), 0);
    if (((results - wanted).abs() <= tolerance).all().item<bool>()) return kind;
  }
  return std::nullopt;
}

// A formula of `input` and of constants, which is run on the sample points as it grows.
class SampledFormula {
 public:
  SampledFormula(Value* input, NativeGraph& graph)
      : input_(input), graph_(graph), values_{{input, samplePoints().clone()}} {}

  // Adds the next node that reads one of its values. False if that is no step of a formula.
  bool grow() {
    Node* next = nullptr;
    for (Node* reader : readers()) {
      if (reader->owningBlock() != input_->node()->owningBlock() || !isFormulaStep(reader)) return false;
      if (!next || reader->isBefore(next)) next = reader;
    }
    if (!next || nodes.size() == kMaxFormulaNodes) return false;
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
      if (value != nodes.back()->output() && (graph_.aliasing.isPinned(value) || !readersOf(value).empty()))
        return std::nullopt;
    }
    return activationWith(values_.at(nodes.back()->output()).toTensor());
  }

  std::vector<Node*> nodes;

 private:
  std::optional<IValue> constantOf(Value* operand) const {
    const bool isUsable = !graph_.statics.isLate(operand) && (!isTensor(operand) || graph_.number(operand));
    return isUsable ? graph_.statics.get(operand) : std::nullopt;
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
  NativeGraph& graph_;
  std::unordered_map<Value*, IValue> values_;
};

// Readers of only the value's shape do not count.
Match<FoundActivation> matchActivation(const EpilogueOp& op, NativeGraph& graph) {
  Value* value = op.output();
  Node* reader = soleDataUser(value);
  if (!op.activation.isNone() || op.combine > runtime::Combine::AddBefore || !op.program.empty() ||
      graph.aliasing.isPinned(value))
    return {};
  if (reader) {
    if (const auto bounds = boundsOf(reader, graph.statics); bounds && bounds->low <= bounds->high)
      return FoundActivation{{runtime::Activation::Clamp, bounds->low, bounds->high}, {reader}};
  }
  if (const auto slope = reader && functionalName(reader) == "aten::leaky_relu"
                             ? graph.number(reader->input(1))
                             : std::nullopt)
    return FoundActivation{{runtime::Activation::LeakyRelu, *slope}, {reader}};
  for (SampledFormula formula(value, graph); formula.grow();) {
    if (const auto kind = formula.activation()) return FoundActivation{{*kind}, formula.nodes};
  }
  return {};
}

}  // namespace

void fuseActivation(EpilogueOp& op, NativeGraph& graph) {
  const auto found = graph.accept(matchActivation(op, graph), op.node, "activation");
  if (!found) return;
  op.activation = found->activation;
  for (Node* node : found->nodes | std::views::reverse) graph.fuse(node, op);
}

}  // namespace jitquant::native
