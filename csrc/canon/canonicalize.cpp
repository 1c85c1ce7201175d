#include "canon/canonicalize.h"

#include "ir/builder.h"
#include "ir/flatten.h"
#include "ops/activation.h"
#include "ops/table.h"

namespace jitquant {

Node* soleDataUser(Value* value) {
  Node* found = nullptr;
  for (const Use& use : value->uses()) {
    if (hasRule(use.user, Rule::Metadata)) continue;
    if (found || use.offset != 0 || use.user->owningBlock() != value->node()->owningBlock()) return nullptr;
    found = use.user;
  }
  return found;
}

void hoistActivations(Graph& graph, StaticValues& statics) {
  for (Node* node : allNodes(graph)) {
    const Op* op = opOf(node);
    Node* activation = op && op->fusesRelu ? soleDataUser(node->output()) : nullptr;
    if (!activation || !boundsOf(activation, statics)) continue;
    Builder builder = Builder::before(node);
    for (size_t i = 1; i < activation->inputs().size(); ++i)
      activation->replaceInput(i, builder.reuse(activation->input(i)));
    activation->moveAfter(node);
    node->output()->replaceAllUsesAfterNodeWith(activation, activation->output());
  }
}

void canonicalize(Program& program, bool tuned) {
  bool decomposed = false;
  for (StaticValues before(program); Method& method : program.methods)
    resolveWeightSplits(*method.graph, before);
  for (Method& method : program.methods) {
    decomposed |= decomposeAttention(*method.graph);
    foldListAppends(*method.graph);
    liftLineUpsampling(*method.graph);
  }
  if (decomposed) simplify(program);

  StaticValues statics(program);
  for (Method& method : program.methods) {
    Graph& graph = *method.graph;
    unifyLayers(graph, statics);
    resolveStringPadding(graph, statics);
    foldBatchNorm(graph, statics);
    removeDeadCode(graph);
    hoistActivations(graph, statics);
    if (tuned) absorbPadding(graph, statics);
    removeDeadCode(graph);
  }
}

}  // namespace jitquant
