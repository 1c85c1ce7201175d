#include "compat/replicate.h"

#include "quant/pairs.h"
#include "transforms/writes.h"

namespace jitquant {
namespace {

bool hasOneUseInItsBlock(Value* value) {
  return soleUser(value) && soleUser(value)->owningBlock() == value->node()->owningBlock();
}

// Whether the value can be had inside the branch, at worst by reading a constant or an attribute again.
bool isAvailableIn(Node* branch, Value* value) {
  Node* node = value->node();
  if (node->kind() == prim::Constant || dominates(node, branch)) return true;
  return node->kind() == prim::GetAttr && isAvailableIn(branch, node->input());
}

void moveIntoBranches(Node* quantize, const Aliasing& aliasing) {
  Value* result = quantize->input(0);
  Node* branch = result->node();
  if (branch->kind() != prim::If || (aliasing.isPinned(result) && !soleUser(result)) ||
      !std::ranges::all_of(quantize->inputs().slice(1),
                           [&](Value* input) { return isAvailableIn(branch, input); })) {
    return;
  }
  // A new output, as the old one may have other users.
  std::vector<Node*> copies;
  for (Block* arm : branch->blocks()) {
    Value* value = arm->outputs()[result->offset()];
    if (value->node()->kind() != prim::Uninitialized) {
      Builder builder = Builder::atEnd(arm);
      std::vector<Operand> inputs{value};
      for (Value* input : quantize->inputs().slice(1)) inputs.emplace_back(builder.reuse(input));
      value = builder.call(quantize->kind().toQualString(), inputs);
      copies.push_back(value->node());
    }
    arm->registerOutput(value);
  }
  quantize->output()->replaceAllUsesWith(branch->addOutput()->setType(c10::TensorType::get()));
  quantize->destroy();
  if (!result->hasUses()) {
    for (Block* arm : branch->blocks()) arm->eraseOutput(result->offset());
    branch->eraseOutput(result->offset());
  }
  for (Node* copy : copies) moveIntoBranches(copy, aliasing);
}

}  // namespace

void replicateChooseQParams(Graph& graph, const Aliasing& aliasing) {
  std::vector<Value*> triples;
  for (Node* node : allNodes(graph)) {
    if (node->outputs().size() == 1 && tripleChoice(node->output())) triples.push_back(node->output());
  }
  for (Value* triple : triples) {
    Node* choice = tripleChoice(triple);
    if (hasOneUseInItsBlock(triple) && !aliasing.isWritten(triple)) continue;
    for (const Use& use : std::vector(triple->uses())) {
      Builder builder = Builder::before(use.user);
      use.user->replaceInput(use.offset, insertTriple(builder, choice->input(0), choice->input(1),
                                                      pairQuantize(triple)->input(3)));
    }
    removeUnusedPair(triple);
  }
}

void replicateQuantize(Graph& graph, const Aliasing& aliasing) {
  for (Node* node : allNodes(graph)) {
    if (isQuantize(node)) moveIntoBranches(node, aliasing);
  }
}

void replicateDequantize(Graph& graph, const Aliasing& aliasing) {
  for (Node* node : allNodes(graph)) {
    if (!is(node, "aten::dequantize") || aliasing.isPinned(node->output()) ||
        aliasing.isPinned(node->input()) || hasOneUseInItsBlock(node->output())) {
      continue;
    }
    dequantizeEachUse(node->input(), std::vector(node->output()->uses()));
    node->destroy();
  }
}

void replicateChooseQParams(Graph& graph) {
  privatizeWrites(graph, Aliasing::QuantPairs::Transparent);
  const Aliasing aliasing(graph, Aliasing::QuantPairs::Transparent);
  // A change to a triple's result would be lost in the copies.
  for (Node* node : allNodes(graph)) {
    if (node->outputs().size() != 1 || !tripleChoice(node->output()) || !aliasing.isPinned(node->output()))
      continue;
    for (const Use& use : std::vector(node->output()->uses())) {
      if (!is(use.user, "aten::linear"))
        use.user->replaceInput(use.offset, tripleChoice(node->output())->input(0));
    }
  }
  replicateChooseQParams(graph, aliasing);
}

void replicateQuantize(Graph& graph) {
  privatizeWrites(graph);
  replicateQuantize(graph, Aliasing(graph));
}

void replicateDequantize(Graph& graph) {
  privatizeWrites(graph);
  Aliasing aliasing(graph);
  for (Node* node : allNodes(graph)) {
    if (is(node, "aten::dequantize") && aliasing.isWritten(node->input())) aliasing.pin(node->input());
  }
  replicateDequantize(graph, aliasing);
}

}  // namespace jitquant
