#include "transforms/canonical/canonicalize.h"

#include "ir/builder.h"
#include "ops/activation.h"
#include "ops/table.h"
#include "transforms/flatten.h"
#include "transforms/writes.h"

namespace jitquant {

void hoistActivations(Graph& graph, StaticValues& statics) {
  for (Node* node : allNodes(graph)) {
    const Op* op = opOf(node);
    Node* activation = op && op->fusesClamp ? soleDataUser(node->output()) : nullptr;
    if (!activation || !boundsOf(activation, statics)) continue;
    Builder builder = Builder::before(node);
    for (size_t i = 1; i < activation->inputs().size(); ++i)
      activation->replaceInput(i, builder.reuse(activation->input(i)));
    activation->moveAfter(node);
    node->output()->replaceAllUsesAfterNodeWith(activation, activation->output());
  }
}

LearnedRanges canonicalize(Program& program, bool liftsLineUpsampling) {
  bool decomposed = false;
  for (StaticValues before(program); Method& method : program.methods)
    resolveWeightSplits(*method.graph, before);
  for (Method& method : program.methods) {
    decomposed |= decomposeAttention(*method.graph);
    foldListAppends(*method.graph);
    if (liftsLineUpsampling) liftLineUpsampling(*method.graph);
    privatizeWrites(*method.graph);
  }
  if (decomposed) simplify(program);

  LearnedRanges learned;
  if (learned.replaceFakeQuantization(program)) simplify(program);
  bool widened = false;
  for (StaticValues before(program); Method& method : program.methods)
    widened |= computeInFloat32(*method.graph, before);
  if (widened) simplify(program);

  StaticValues statics(program);
  for (Method& method : program.methods) {
    Graph& graph = *method.graph;
    unifyLayers(graph, statics);
    resolveStringPadding(graph, statics);
    if (!learned.empty()) foldChannelFactors(graph, statics);
    foldBatchNorm(graph, statics);
    removeDeadCode(graph);
    hoistActivations(graph, statics);
    keepAttentionContiguous(graph, program.source);
    removeDeadCode(graph);
    privatizeWrites(graph);
  }
  return learned;
}

}  // namespace jitquant
