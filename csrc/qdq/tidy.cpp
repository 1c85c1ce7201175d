#include "qdq/tidy.h"

#include <torch/csrc/jit/passes/constant_propagation.h>

#include "canon/canonicalize.h"
#include "ir/execution.h"
#include "ir/state.h"
#include "qdq/detours.h"
#include "qdq/layout.h"
#include "qdq/repair.h"
#include "qdq/replicate.h"

namespace jitquant {
namespace {

constexpr auto kThroughPairs = Aliasing::QuantPairs::Transparent;

}  // namespace

void inlineAndFold(std::shared_ptr<Graph> graph) {
  inlineAll(*graph);
  markBareStatements(*graph);
  // First, since a pair after a bare `y.add_(z)` is dead code until the readers of y are pointed at it.
  const Aliasing redirectReaders(*graph, kThroughPairs);
  torch::jit::ConstantPropagation(graph);
  for (Node* node : allNodes(*graph)) forwardTupleElements(node);
  removeDeadCode(*graph);
  markBareStatements(*graph);
}

void tidy(const Module& module, const Method& method, QuantType type, Target target, bool debug,
          Warnings& warnings) {
  Graph& graph = *method.graph;
  if (type == QuantType::Static) liftLineUpsampling(graph);
  dropUnusedTriples(graph);
  replicateChooseQParams(graph, Aliasing(graph, kThroughPairs));
  dropPairsAroundWrites(graph, Aliasing(graph, kThroughPairs));

  Program program(module, {method});
  findState(program);
  program.state.merge(assignableSlots(module));
  StaticValues statics(program);
  dropUnusableWeightPairs(graph, statics, type, target);
  dropUnusedTriples(graph);
  removeDeadCode(graph);

  const Aliasing aliasing(graph);
  replicateQuantize(graph, aliasing);
  replicateDequantize(graph, aliasing);
  const bool scalars = Propagator(target, statics, aliasing).propagateAll(graph.block());
  if (scalars && debug && target == Target::TorchFinalize) {
    warnings.emplace_back(
        "debug=True does not model the qparams of add_scalar and mul_scalar, so its numbers differ from the "
        "finalized module's");
  }
  unmarkBareStatements(graph);
  dropNeedlessDequantize(graph, aliasing);
  removeDeadCode(graph);
  keepViewsWorking(graph, aliasing);
}

}  // namespace jitquant
