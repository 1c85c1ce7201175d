#include "ir/execution.h"

#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

namespace jitquant {

void inlineAll(Graph& graph) {
  const torch::jit::GraphOptimizerEnabledGuard optimized(true);
  for (size_t depth = 0; depth < kMaxNesting && std::ranges::any_of(allNodes(graph), calleeOf); ++depth)
    torch::jit::Inline(graph);
}

void keepInlined(torch::jit::Function& function) {
  const torch::jit::GraphOptimizerEnabledGuard optimized(true);
  torch::jit::toGraphFunction(function).optimized_graph();
}

void runPlainly(const Module& module) {
  const torch::jit::GraphOptimizerEnabledGuard plain(false);
  for (torch::jit::Function* method : module.type()->methods()) {
    torch::jit::GraphFunction& function = torch::jit::toGraphFunction(*method);
    function._set_initial_executor_execution_mode(torch::jit::ExecutorExecutionMode::SIMPLE);
    function.get_executor();  // made now, from the graph as it is
  }
}

}  // namespace jitquant
