#include "compat/fusible_form.h"

#include <torch/csrc/jit/passes/constant_propagation.h>

#include "analysis/state.h"
#include "backend/torch/layout.h"
#include "backend/torch/propagate.h"
#include "backend/torch/torch_backend.h"
#include "compat/detours.h"
#include "compat/replicate.h"
#include "compat/saturation.h"
#include "ir/execution.h"
#include "transforms/canonical/canonicalize.h"
#include "transforms/writes.h"

namespace jitquant {
namespace {

constexpr auto kThroughPairs = Aliasing::QuantPairs::Transparent;

Aliasing aliasingThroughPairs(Graph& graph) {
  privatizeWrites(graph, kThroughPairs);
  return Aliasing(graph, kThroughPairs);
}

// One method, without the others that may assign the attributes which it reads.
Program programOf(const Module& module, const Method& method) {
  Program program(module, {method});
  privatizeWrites(*method.graph);
  program.state = findState(program);
  program.state.merge(assignableSlots(module));
  return program;
}

}  // namespace

BareStatements inlineAndFold(std::shared_ptr<Graph> graph) {
  BareStatements bare;
  inlineAll(*graph);
  bare.note(*graph);
  // First, since a pair after a bare `y.add_(z)` is dead code until the readers of y are pointed at it.
  privatizeWrites(*graph, kThroughPairs);
  torch::jit::ConstantPropagation(graph);
  for (Node* node : allNodes(*graph)) forwardTupleElements(node);
  removeDeadCode(*graph);
  bare.note(*graph);
  return bare;
}

void repairAndReplicate(const Module& module, const Method& method, QuantType type, const KernelFit& fit) {
  Graph& graph = *method.graph;
  if (type == QuantType::Static) liftLineUpsampling(graph);
  dropUnusedTriples(graph);
  replicateChooseQParams(graph, aliasingThroughPairs(graph));
  dropPairsAroundWrites(graph, aliasingThroughPairs(graph));

  const Program program = programOf(module, method);
  StaticValues statics(program);
  dropUnusableWeightPairs(graph, statics, type, fit);
  dropUnusedTriples(graph);
  removeDeadCode(graph);

  privatizeWrites(graph);
  const Aliasing aliasing(graph);
  replicateQuantize(graph, aliasing);
  replicateDequantize(graph, aliasing);
}

void makeFusible(const Module& module, const Method& method, const BareStatements& bare, QuantType type,
                 bool debug, Warnings& warnings) {
  const TorchBackend backend = TorchBackend::current();
  repairAndReplicate(module, method, type, {.engine = backend.engine(), .reachesAnyKernel = true});

  Graph& graph = *method.graph;
  const Program program = programOf(module, method);
  StaticValues statics(program);
  const Aliasing aliasing(graph);
  if (propagateForFinalize(graph, bare, backend.engine(), statics, aliasing) && debug) {
    warnings.emplace_back(
        "debug=True does not model the qparams of add_scalar and mul_scalar, so its numbers differ from the "
        "finalized module's");
  }
  dropNeedlessDequantize(graph, aliasing);
  removeDeadCode(graph);
  keepViewsWorking(graph, aliasing);
  if (backend.fullRangeSaturates()) warnOfFullGrids(graph, statics, warnings);
  warnOfEngineBoundKernels(graph, statics, warnings);
  if (!debug) avoidFaultyConvKernels(graph, backend.engine(), statics);
}

}  // namespace jitquant
