#include "ir/execution.h"

#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

namespace jitquant {
namespace {

void makeSimpleExecutor(torch::jit::GraphFunction& function) {
  function._set_initial_executor_execution_mode(torch::jit::ExecutorExecutionMode::SIMPLE);
  function.get_executor();  // made now, from the graph as it is
}

// Inlining thousands of probes takes longer than calibration. A call through an interface stays a call.
void keepCallsToOwnParts(Graph& graph, const torch::jit::CompilationUnit& unit) {
  const auto opaque = c10::InterfaceType::create("__torch__.jitquant.Part", /*is_module=*/true);
  for (Node* node : allNodes(graph)) {
    torch::jit::GraphFunction* callee = node->kind() == prim::CallMethod ? calleeOf(node) : nullptr;
    if (!callee || unit.find_function(callee->qualname()) != callee || !soleUser(node->input(0))) continue;
    makeSimpleExecutor(*callee);
    node->input(0)->setType(opaque);
  }
}

}  // namespace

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
    keepCallsToOwnParts(*function.optimized_graph(), *module._ivalue()->compilation_unit());
    makeSimpleExecutor(function);
  }
}

}  // namespace jitquant
