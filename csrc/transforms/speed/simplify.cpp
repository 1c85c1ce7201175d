#include "transforms/speed/simplify.h"

#include "ir/builder.h"
#include "ops/shape_rules.h"
#include "transforms/speed/selections.h"
#include "transforms/speed/speed.h"
#include "transforms/speed/views.h"
#include "transforms/writes.h"

namespace jitquant {
namespace {

bool isPureOp(Node* node) {
  if (isAnyOf(node, {"prim::ListConstruct", "prim::NumToTensor", "prim::dtype", "prim::device"})) return true;
  const std::string name = plainOpName(node);
  // Without arguments it reads a global, such as the grad mode.
  return !name.empty() && !isInPlace(node) && !node->inputs().empty() && node->outputs().size() == 1 &&
         !node->hasSideEffects() && !node->isNondeterministic() && name.find("empty") == name.npos &&
         name.find("autocast") == name.npos && name != "wait";
}

// The int that an int or an int64 tensor without dimensions holds; else null.
Value* intIn(Value* value, Builder& builder, StaticValues& statics, const Aliasing& aliasing) {
  if (value->type()->kind() == c10::TypeKind::IntType) return value;
  if (aliasing.isWritten(value) || aliasing.isPinned(value) || statics.isLate(value)) return nullptr;
  if (value->node()->kind() == prim::NumToTensor)
    return intIn(value->node()->input(), builder, statics, aliasing);
  const auto tensor = isTensor(value) ? statics.tensor(value) : std::nullopt;
  return tensor && tensor->dim() == 0 && tensor->scalar_type() == at::kLong
             ? builder.constant(tensor->item<int64_t>())
             : nullptr;
}

// The op on ints that gives what this one gives on int64 tensors; else null.
const char* intOpOf(Node* node, StaticValues& statics) {
  const size_t count = node->inputs().size();
  if (isAnyOf(node, {"aten::add", "aten::sub", "aten::rsub"}) && count == 3 &&
      statics.number(node->input(2)) == 1)
    return is(node, "aten::add") ? "aten::add" : "aten::sub";
  if (is(node, "aten::mul") && count == 2) return "aten::mul";
  // By a positive constant, since nothing checks an int's remainder for a division by zero.
  if (count < 2 || !(statics.number(node->input(1)) > 0)) return nullptr;
  if (is(node, "aten::remainder") && count == 2) return "aten::remainder";
  const auto rounding = is(node, "aten::div") && count == 3 ? statics.get(node->input(2)) : std::nullopt;
  const bool floors = rounding && rounding->isString() && rounding->toStringRef() == "floor";
  return floors || (is(node, "aten::floor_divide") && count == 2) ? "aten::floordiv" : nullptr;
}

// Whether the node gives its first operand's values back.
bool isNeutralArithmetic(Node* node, StaticValues& statics) {
  const bool sums = isAnyOf(node, {"aten::add", "aten::sub"}) && node->inputs().size() == 3;
  const bool scales = isAnyOf(node, {"aten::mul", "aten::div"}) && node->inputs().size() == 2;
  return (sums || scales) && isTensor(node->input(0)) && !statics.isLate(node->input(1)) &&
         statics.number(node->input(1)) == (sums ? 0 : 1);
}

// Last first, so that what only a removed node read goes too.
void removeUnreadOps(Graph& graph, std::unordered_map<Node*, Layer*>& layers) {
  for (const std::vector<Node*> nodes = allNodes(graph); Node* node : nodes | std::views::reverse) {
    if (node->hasUses() || !isPureOp(node)) continue;
    if (const auto found = layers.find(node); found != layers.end()) {
      if (!found->second->has(Precision::Float)) found->second->decline("nothing reads its result");
      found->second->node = nullptr;
      layers.erase(found);
    }
    node->destroy();
  }
}

}  // namespace

void computeSizesAsInts(Graph& graph, StaticValues& statics, const NodeFilter& isKept) {
  const Aliasing aliasing(graph);
  for (Node* node : allNodes(graph)) {
    if (node->outputs().size() != 1 || statics.isStatic(node->output()) || isKept(node)) continue;
    Builder builder = Builder::before(node);
    if (is(node, "aten::Int") && isTensor(node->input())) {
      if (Value* number = intIn(node->input(), builder, statics, aliasing))
        node->output()->replaceAllUsesWith(number);
      continue;
    }
    if (is(node, "aten::ScalarImplicit")) {
      // An op on tensors takes an int as a Scalar. One on numbers would become another overload.
      Value* number = intIn(node->input(), builder, statics, aliasing);
      for (const Use& use : number ? node->output()->uses() : std::vector<Use>()) {
        if (use.user->kind().is_aten() && use.user->outputs().size() == 1 && isTensor(use.user->output()))
          use.user->replaceInput(use.offset, number);
      }
      continue;
    }
    Value* result = node->output();
    const char* op = isTensor(result) && !aliasing.isWritten(result) && !aliasing.isPinned(result)
                         ? intOpOf(node, statics)
                         : nullptr;
    Value* first = op ? intIn(node->input(0), builder, statics, aliasing) : nullptr;
    Value* second = first ? intIn(node->input(1), builder, statics, aliasing) : nullptr;
    if (!second) continue;
    if (is(node, "aten::rsub")) std::swap(first, second);
    result->replaceAllUsesWith(
        builder.call("prim::NumToTensor", {builder.call(op, {first, second}, c10::IntType::get())}));
  }
}

void skipNeutralOps(Graph& graph, StaticValues& statics, const NodeFilter& isKept) {
  const Aliasing aliasing(graph);
  Shapes shapes(graph, statics, aliasing);
  for (Node* node : allNodes(graph)) {
    if (node->outputs().size() != 1 || node->inputs().empty() || statics.isStatic(node->output()) ||
        isKept(node))
      continue;
    Value *input = node->input(0), *output = node->output();
    if (aliasing.isPinned(input) || aliasing.isPinned(output) || !isNeutralArithmetic(node, statics))
      continue;
    // The result is a dense tensor of its own, so the operand must be one too.
    const bool isFresh = (broadcasts(input->node()) || is(input->node(), "aten::arange")) &&
                         !isInPlace(input->node()) && soleUser(input) &&
                         input->node()->owningBlock() == node->owningBlock();
    if (isFresh && shapes.dtypeOf(input) && shapes.dtypeOf(input) == shapes.dtypeOf(output))
      output->replaceAllUsesWith(input);
  }
}

void shareIndexComputations(Graph& graph, StaticValues& statics, const NodeFilter& isKept) {
  const Aliasing aliasing(graph);
  Shapes shapes(graph, statics, aliasing);
  const auto changes = [&](Value* value) { return aliasing.isWritten(value) || aliasing.isPinned(value); };
  std::unordered_set<Value*> fromSizes;  // computed from numbers and constants alone
  std::unordered_map<std::string, Value*> earlier;
  for (Node* node : allNodes(graph)) {
    if (!isPureOp(node) || isKept(node) || statics.isStatic(node->output())) continue;
    Value* output = node->output();
    if (changes(output) || aliasing.isReturned(output) || aliasing.isStored(output) ||
        std::ranges::any_of(node->inputs(), changes))
      continue;
    const bool isNumber = output->type()->isSubtypeOf(*c10::NumberType::get());
    if (isNumber || std::ranges::all_of(node->inputs(), [&](Value* input) {
          return fromSizes.contains(input) || statics.isStatic(input) ||
                 input->type()->isSubtypeOf(*c10::NumberType::get());
        }))
      fromSizes.insert(output);
    // Activations are left alone, since a fusion needs their only reader. So are lists of tensors.
    const auto dtype = isTensor(output) ? shapes.dtypeOf(output) : std::nullopt;
    if (!fromSizes.contains(output) && !(dtype && at::isIntegralType(*dtype, true))) continue;
    if (!isTensor(output) && !isNumber && *output->type() != *c10::ListType::ofInts()) continue;
    std::string key = c10::str(node->kind().toQualString(), " ", output->type()->str());
    for (Value* input : node->inputs()) {
      const auto identity = statics.identity(input);
      key += identity ? c10::str(" static ", *identity) : c10::str(" ", input->unique());
    }
    Value*& first = earlier[key];
    first&& dominates(first->node(), node) ? output->replaceAllUsesWith(first) : void(first = output);
  }
}

void simplifyFloatOps(Program& program, Layers& layers, StaticValues& statics) {
  auto index = layersByNode(layers);
  const NodeFilter isQuantized = [&](Node* node) {
    return index.contains(node) && !index.at(node)->has(Precision::Float);
  };
  std::unordered_set<const Graph*> quantized;
  for (const Layer& layer : layers) {
    if (layer.node && !layer.has(Precision::Float)) quantized.insert(layer.node->owningGraph());
  }
  for (Method& method : program.methods) {
    Graph& graph = *method.graph;
    if (!quantized.contains(&graph)) continue;
    removeIdleOps(graph, statics);
    privatizeWrites(graph);
    for (const auto rewrite : {computeSizesAsInts, skipNeutralOps}) {
      rewrite(graph, statics, isQuantized);
      removeUnreadOps(graph, index);
    }
    {
      const Aliasing aliasing(graph);
      Shapes shapes(graph, statics, aliasing);
      simplifyViews(graph, shapes, aliasing, statics, isQuantized);
    }
    removeUnreadOps(graph, index);
    shareIndexComputations(graph, statics, isQuantized);
    removeUnreadOps(graph, index);
    hoistSelections(graph, statics);
  }
}

}  // namespace jitquant
