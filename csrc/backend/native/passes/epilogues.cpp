// The driver of the patterns that start from a native op's result.
#include "backend/native/passes/passes.h"

namespace jitquant::native {
namespace {

using Pattern = EpilogueOp* (*)(Node*, NativeGraph&);
constexpr std::array<Pattern, 7> kPatterns{fuseBinary,     fuseProgram, raisePool,   raiseUpsampling,
                                           raiseGroupNorm, raiseCat,    raiseShuffle};

// In program order, so that both operands of a sum are ops by the time that it is met.
void fuseInBlock(Block* block, NativeGraph& graph) {
  for (Node* node = block->nodes().front(); node != block->return_node();) {
    // Its op stands after the branch, and is visited in its turn.
    if (!raiseInterpolate(node, graph)) {
      for (Block* inner : node->blocks()) fuseInBlock(inner, graph);
    }
    Node* previous = node->prev();
    EpilogueOp* op = graph.opAt<EpilogueOp>(node);
    for (const Pattern pattern : kPatterns) {
      if (!op) op = pattern(node, graph);
    }
    if (op) fuseActivation(*op, graph);
    // The node may be gone, and so may some after it.
    node = op && op->node != node ? previous->next() : node->next();
  }
}

}  // namespace

void fuseEpilogues(NativeGraph& graph) {
  fuseInBlock(graph.script.block(), graph);
}

}  // namespace jitquant::native
