#include "pipeline/survey.h"

#include "ir/assemble.h"
#include "ops/table.h"
#include "ops/traits.h"
#include "pipeline/class_heads.h"
#include "pipeline/interface.h"
#include "transforms/flatten.h"
#include "transforms/subnormals.h"

namespace jitquant {
namespace {

using OutputKind = OutputFacts::Kind;

std::pair<OutputKind, int64_t> kindOf(Value* value, int64_t vocabulary, StaticValues& statics) {
  for (Node* node = value->node(); !node->inputs().empty(); node = value->node()) {
    if (isAnyOf(node, {"aten::softmax", "aten::log_softmax"})) {
      const auto axis = statics.ints(node->input(1));
      if (!axis) break;
      return {is(node, "aten::softmax") ? OutputKind::Probabilities : OutputKind::Logits, axis->front()};
    }
    if (isAnyOf(node, {"aten::sigmoid", "aten::sigmoid_"})) return {OutputKind::Odds, -1};
    if (isAnyOf(node, {"aten::linear", "aten::addmm", "aten::matmul", "aten::mm"}))
      return {isClassHead(node, vocabulary, statics) ? OutputKind::Logits : OutputKind::Projection, -1};
    if (hasFamily(node, Family::Conv))
      return {isClassHead(node, vocabulary, statics) ? OutputKind::ChannelLogits : OutputKind::Projection, 1};
    const bool shifts =
        isAnyOf(node, {"aten::add", "aten::add_", "aten::sub"}) && statics.isStatic(node->input(1));
    if (node->kind() == prim::If) {
      const bool raises =
          node->blocks()[0]->outputs()[value->offset()]->node()->kind() == prim::Uninitialized;
      value = node->blocks()[raises ? 1 : 0]->outputs()[value->offset()];
    } else if (shifts || hasTrait(node, Trait::Reshapes) || hasTrait(node, Trait::KeepsScores)) {
      // A product of two activations is a gate, and a quotient a normalized embedding.
      if (isAnyOf(node, {"aten::mul", "aten::mul_", "aten::div", "aten::div_"}) && isTensor(node->input(1)) &&
          !statics.isStatic(node->input(1)))
        break;
      value = node->input(0);
    } else {
      break;
    }
  }
  return {OutputKind::Values, -1};
}

// Indexing by a mask selects, but the code does not say whether an index is one.
bool selects(Node* node, StaticValues& statics) {
  const std::string name = functionalName(node);
  if (hasTrait(node, Trait::Selects) || name.ends_with("::nms")) return true;
  if (name == "aten::where") return node->inputs().size() == 1;
  if (name != "aten::index" || !isTensor(node->input(0)) || statics.isStatic(node->input(1))) return false;
  return std::ranges::any_of(node->input(1)->node()->inputs(), [](Value* index) {
    return isAnyOf(index->node(), {"aten::gt", "aten::ge", "aten::lt", "aten::le", "aten::__and__"});
  });
}

// The values that follow from a selection with no layer since, as one in a mixture of experts is not seen
// outside.
std::unordered_set<Value*> selectedValues(Graph& graph, StaticValues& statics) {
  std::unordered_set<Value*> selected;
  const auto isSelected = [&](Value* value) { return selected.contains(value); };
  const std::function<void(Block*)> visit = [&](Block* block) {
    for (Node* node : block->nodes()) {
      bool follows = !hasRule(node, Rule::Weighted) && std::ranges::any_of(node->inputs(), isSelected);
      for (Block* inner : node->blocks()) {
        visit(inner);
        follows |= std::ranges::any_of(inner->outputs(), isSelected);
      }
      if (!follows && !selects(node, statics)) continue;
      selected.insert(node->outputs().begin(), node->outputs().end());
      if (isAnyOf(node, {"aten::append", "aten::_set_item"})) selected.insert(node->input(0));
    }
  };
  visit(graph.block());
  return selected;
}

void describe(Value* value, OutputFacts facts, const std::unordered_set<Value*>& selected, int64_t vocabulary,
              StaticValues& statics, std::vector<OutputFacts>& found) {
  Node* node = value->node();
  const auto keyOf = [&](Value* key) {
    const auto known = statics.get(key);
    return known && known->isString() ? known->toStringRef() : "*";
  };
  const auto descend = [&](Value* part, std::string key) {
    OutputFacts inner = facts;
    inner.position.push_back(std::move(key));
    describe(part, inner, selected, vocabulary, statics, found);
  };
  if (node->kind() == prim::TupleConstruct || node->kind() == prim::ListConstruct) {
    for (size_t i = 0; i < node->inputs().size(); ++i) descend(node->input(i), std::to_string(i));
  } else if (node->kind() == prim::DictConstruct) {
    for (size_t i = 0; i < node->inputs().size(); i += 2) descend(node->input(i + 1), keyOf(node->input(i)));
  } else {
    std::tie(facts.kind, facts.axis) = kindOf(value, vocabulary, statics);
    facts.isSelected = selected.contains(value);
    return found.push_back(facts);
  }
  for (const Use& use : value->uses()) {
    if (use.offset == 0 && isAnyOf(use.user, {"aten::append", "aten::_set_item"})) {
      descend(use.user->inputs().back(), is(use.user, "aten::append") ? "*" : keyOf(use.user->input(1)));
    }
  }
}

}  // namespace

Survey survey(const Module& module, const std::vector<std::string>& keep) {
  Program program(module, callableSubmodules(module, keep));
  Warnings ignored;
  flatten(program, ignored);
  Survey result{.ported = std::nullopt, .hasState = !program.state.empty()};
  StaticValues statics(program);
  const int64_t vocabulary = vocabularySize(program, statics);
  for (const Method& method : program.methods) {
    Graph& graph = *method.graph;
    result.differentiates |= std::ranges::any_of(
        allNodes(graph), [](Node* node) { return isAnyOf(node, {"aten::grad", "aten::backward"}); });
    describe(graph.outputs()[0], {method.path(), {}}, selectedValues(graph, statics), vocabulary, statics,
             result.outputs);
  }
  // Or float would be slow to judge by, and int8 would get the credit for that.
  if (const FlushedWeights found = flushTinyWeights(program, statics); found.flushed > 0) {
    program.wasPorted = true;
    if (found.slowTheModel())
      result.warnings.push_back(found.describe() + ", also in the float model that is compared and timed");
  }
  if (program.wasPorted) result.ported = assemble(program, {.keepConstants = true, .shareTensors = true});
  return result;
}

}  // namespace jitquant
