// A depthwise convolution runs as one block with the convolution that feeds it and the one that it feeds. The
// ops stay in the graph, and the call of the last does the work of all.
#include "backend/native/passes/passes.h"

namespace jitquant::native {
namespace {

bool canJoinBlock(const ConvOp* op) {
  return op && op->isStatic() && !op->geometry.transposed && op->paddingMode == runtime::PaddingMode::Zeros &&
         !op->isInBlock;
}

// Between the two, a block has only an activation and a uint8 tensor.
bool feedsOnly(const ConvOp* first, const ConvOp* second) {
  return canJoinBlock(first) && canJoinBlock(second) && second->input == first->output() &&
         first->output()->uses().size() == 1 && first->outputQParams &&
         first->combine == runtime::Combine::None && first->program.empty() &&
         first->destination.total == 0 && first->spatialDims == second->spatialDims &&
         first->node->owningBlock() == second->node->owningBlock();
}

Match<std::vector<ConvOp*>> matchConvBlock(ConvOp* depthwise, NativeGraph& graph) {
  if (!depthwise->geometry.isDepthwise() || graph.worksOnSmallTensors(depthwise->node)) return {};
  const auto& uses = depthwise->output()->uses();
  ConvOp *expand = graph.producerOf<ConvOp>(depthwise->input),
         *project = uses.empty() ? nullptr : graph.opAt<ConvOp>(uses[0].user);
  std::vector<ConvOp*> block{depthwise};
  if (feedsOnly(expand, depthwise)) block.insert(block.begin(), expand);
  if (feedsOnly(depthwise, project)) block.push_back(project);
  if (block.size() == 1) return {};
  if (!graph.isUnchangedBetween(block.front()->input, block.front()->node, block.back()->node))
    return Declined{"its input may be written before its last convolution"};
  return block;
}

}  // namespace

void fuseConvBlocks(NativeGraph& graph) {
  for (ConvOp* op : graph.ops<ConvOp>()) {
    const auto block = graph.accept(matchConvBlock(op, graph), op->node, "block of convolutions");
    if (!block) continue;
    for (ConvOp* member : *block) member->isInBlock = true;
    block->back()->earlierInBlock.assign(block->begin(), block->end() - 1);
  }
}

}  // namespace jitquant::native
