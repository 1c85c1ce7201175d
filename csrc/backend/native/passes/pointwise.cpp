// Each formula of pointwise ops becomes one program, which computes the model's own steps in one pass.
//
//   where(x > 0, x, a * expm1(x)) + y      becomes      pointwise(x, y, program)
#include "backend/native/passes/common.h"
#include "backend/native/passes/pointwise_rules.h"
#include "ops/table.h"

namespace jitquant::native {
namespace {

// On a small tensor, this many of torch's ops take as long as one call of the runtime.
constexpr size_t kMinStepsOnSmallTensors = 3;

struct FoundFormula {
  std::vector<Node*> steps;  // in program order; only the last one's result is read elsewhere
  runtime::Program program = {};
  std::vector<Value*> operands = {};
};

bool isData(char letter) {
  return letter == 'v' || letter == 'o' || letter == 'c' || letter == 'b';
}

class FormulaFinder {
 public:
  explicit FormulaFinder(NativeGraph& graph) : graph_(graph) {
    for (Node* node : allNodes(graph.script)) {
      const PointwiseRule* rule = pointwiseRuleOf(node);
      if (rule && isTyped(node, *rule)) rules_.emplace(node->output()->unique(), rule);
    }
  }

  // The largest formula that ends in `root`.
  Match<FoundFormula> match(Node* root) {
    if (!isStep(root) || ruleOf(root->output())->givesBool) return {};
    if (graph_.aliasing.isPinned(root->output())) return kChangedInPlace;
    auto formula = write({root});
    if (!formula) return kChangedInPlace;
    for (std::unordered_set<Node*> tried; Node* next = nextStep(*formula, tried);) {
      tried.insert(next);
      std::vector<Node*> steps = formula->steps;
      steps.insert(std::ranges::find_if(steps, [&](Node* step) { return next->isBefore(step); }), next);
      if (auto longer = write(steps)) formula = std::move(longer);
    }
    if (!pays(*formula)) return {};
    if (graph_.isLayoutObserved(root->output())) return kLayoutIsObserved;
    return *formula;
  }

 private:
  const PointwiseRule* ruleOf(const Value* value) const {
    const auto found = rules_.find(value->unique());
    return found == rules_.end() ? nullptr : found->second;
  }

  bool isStep(Node* node) const {
    return node->outputs().size() == 1 && node->kind().is_aten() && ruleOf(node->output());
  }
  bool isBool(Value* value) const { return ruleOf(value) && ruleOf(value)->givesBool; }
  bool isFloat(Value* value) { return ruleOf(value) ? !isBool(value) : graph_.isFloat32(value); }

  // It does not decide the dtype of a result.
  bool isScalar(Value* value) {
    if (isTensor(value)) return graph_.number(value) || graph_.infoOf(value).rank == 0;
    const c10::TypeKind kind = value->type()->kind();
    return graph_.number(value) || kind == c10::TypeKind::IntType || kind == c10::TypeKind::FloatType;
  }

  // Whether torch computes the node in float32, on more than scalars.
  bool isTyped(Node* node, const PointwiseRule& rule) {
    if (graph_.statics.isStatic(node->output()) || graph_.needsGradient(node) ||
        (isInPlace(node) && (rule.givesBool || !isFloat(node->input(0)))))
      return false;
    bool hasData = false;
    for (size_t i = 0; i < rule.signature.size(); ++i) {
      Value* input = node->input(i);
      switch (rule.signature[i]) {
        case 'o':
          if (input->mustBeNone()) break;
          [[fallthrough]];
        case 'v':
          if (isFloat(input) && graph_.infoOf(input).rank != 0) {
            hasData = true;
          } else if (!isFloat(input) && !isBool(input) && !isScalar(input)) {
            return false;
          }
          break;
        case 'b':
          if (!(hasData = isBool(input))) return false;
          break;
        case 'n':
          if (!graph_.number(input)) return false;
          break;
        case 's':
          if (!torch::jit::constant_as<std::string>(input)) return false;
          break;
        case 'f':
          if (isTensor(input) || graph_.number(input) != static_cast<int>(at::kFloat)) return false;
          break;
      }
    }
    return hasData;
  }

  // A step whose result only the formula reads. One on a smaller tensor would be repeated for each broadcast
  // element.
  Node* nextStep(const FoundFormula& formula, const std::unordered_set<Node*>& tried) {
    Node* root = formula.steps.back();
    const auto isInside = [&](const Use& use) { return std::ranges::count(formula.steps, use.user) > 0; };
    for (Value* operand : formula.operands) {
      Node* node = operand->node();
      if (isStep(node) && !tried.contains(node) && node->owningBlock() == root->owningBlock() &&
          !graph_.aliasing.isPinned(operand) && std::ranges::all_of(operand->uses(), isInside) &&
          mayHaveSameSizes(operand, root->output(), graph_))
        return node;
    }
    return nullptr;
  }

  // Empty if the steps are too many, or if their operands change before the last step, where all are read.
  std::optional<FoundFormula> write(const std::vector<Node*>& steps) {
    FoundFormula formula{steps};
    runtime::Program& program = formula.program;
    std::unordered_map<Value*, int64_t> positions;
    const auto termOf = [&](Value* value) {
      if (!positions.contains(value)) {
        const auto number = graph_.number(value);
        positions[value] = number ? program.addScalar(static_cast<float>(*number))
                                  : program.add(runtime::Opcode::Operand, std::ssize(formula.operands));
        if (!number) formula.operands.push_back(value);
      }
      return Term{&program, positions[value]};
    };
    for (Node* step : steps) {
      const PointwiseRule& rule = *ruleOf(step->output());
      // In the order of the inputs, since that of a formula's terms is the compiler's to choose.
      for (size_t i = 0; i < rule.signature.size(); ++i) {
        if (isData(rule.signature[i]) && !step->input(i)->mustBeNone()) termOf(step->input(i));
      }
      positions[step->output()] = rule.write({step, graph_, termOf}).position;
    }
    // The result must be the last instruction.
    const int64_t result = positions[steps.back()->output()];
    if (result != std::ssize(program.instructions) - 1) program.add(runtime::Opcode::Maximum, result, result);
    const bool fits = std::ssize(program.instructions) <= runtime::kMaxInstructions &&
                      std::ssize(formula.operands) <= runtime::kMaxPointwiseOperands;
    return fits && operandsLast(formula) ? std::optional(std::move(formula)) : std::nullopt;
  }

  bool operandsLast(const FoundFormula& formula) const {
    const Aliasing& aliasing = graph_.aliasing;
    if (std::ranges::all_of(formula.operands, [&](Value* operand) { return graph_.isNeverWritten(operand); }))
      return true;
    if (formula.steps.size() > 1 &&
        std::ranges::any_of(formula.operands, [&](Value* operand) { return aliasing.isPinned(operand); }))
      return false;
    return !mayWriteAmong(formula.steps);
  }

  bool pays(const FoundFormula& formula) const {
    const auto isEpilogueResult = [&](Value* operand) {
      return graph_.producerOf<EpilogueOp>(operand) &&
             std::ranges::all_of(dataUses(operand), [&](const Use& use) {
               return std::ranges::count(formula.steps, use.user) > 0;
             });
    };
    return formula.steps.size() >= kMinStepsOnSmallTensors ||
           !graph_.worksOnSmallTensors(formula.steps.back()) ||
           std::ranges::any_of(formula.operands, isEpilogueResult);
  }

  NativeGraph& graph_;
  std::unordered_map<size_t, const PointwiseRule*> rules_;  // by the result of each node that can be a step
};

}  // namespace

void raisePointwise(NativeGraph& graph) {
  FormulaFinder finder(graph);
  const std::vector<Node*> nodes = allNodes(graph.script);
  std::unordered_set<Node*> gone;
  for (Node* root : nodes | std::views::reverse) {
    const auto found = gone.contains(root) ? std::nullopt : graph.accept(finder.match(root), root, "formula");
    if (!found) continue;
    PointwiseOp& op = graph.insert<PointwiseOp>(root);
    op.program.code = found->program;
    for (Value* operand : found->operands) {
      op.program.addOperand(
          isTensor(operand) ? operand : Builder::before(op.node).call("prim::NumToTensor", {operand}));
    }
    graph.replaceUses(root->output(), op.output());
    for (Node* step : found->steps | std::views::reverse) {
      graph.creditLayer(step, op);
      gone.insert(step);
      graph.remove(step);
    }
  }
}

}  // namespace jitquant::native
