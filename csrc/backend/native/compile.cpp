#include "backend/native/compile.h"

#include "backend/native/emit.h"
#include "backend/native/graph/verify.h"
#include "backend/native/import.h"
#include "backend/native/pack_weights.h"
#include "backend/native/passes/passes.h"
#include "backend/native/results.h"
#include "transforms/speed/simplify.h"
#include "transforms/speed/speed.h"
#include "transforms/speed/stores.h"
#include "transforms/writes.h"

namespace jitquant::native {
namespace {

enum class CacheMode { Any, Copied, InPlace };

struct Pass {
  const char* name;
  void (*run)(NativeGraph&);
  bool isTunedOnly = false;  // it rewrites float code that has no layer in it
  CacheMode cacheMode = CacheMode::Any;
};

constexpr std::array kPasses{
    Pass{"raiseNorms", raiseNorms, true},
    Pass{"moveAttentionIntoBranches", moveAttentionIntoBranches, true},
    Pass{"untransposeAttention", untransposeAttention, true},
    Pass{"raiseAttention", raiseAttention, true},
    Pass{"raiseRope", raiseRope, true},
    Pass{"shareKeyHeads", shareKeyHeads, true},
    Pass{"fuseCacheIntoAttention", fuseCacheIntoAttention, true, CacheMode::Copied},
    Pass{"appendCachesInPlace", appendCachesInPlace, true, CacheMode::InPlace},
    Pass{"raiseMatmuls", raiseMatmuls, true},
    Pass{"raiseGathers", raiseGathers, true},
    Pass{"skipContiguous", skipContiguous},
    Pass{"fusePadding", fusePadding},
    Pass{"fuseChannelScaling", fuseChannelScaling},
    Pass{"skipContiguous", skipContiguous},
    Pass{"fuseNormIntoLinear", fuseNormIntoLinear},
    Pass{"fuseEpilogues", fuseEpilogues},
    Pass{"spellChannelActivations", spellChannelActivations, true},
    Pass{"raisePointwise", raisePointwise, true},
    Pass{"fuseEpilogues", fuseEpilogues, true},  // now with the programs
    Pass{"raiseReductions", raiseReductions, true},
    Pass{"skipContiguous", skipContiguous, true},
    Pass{"raiseRearrangements", raiseRearrangements, true},
    Pass{"nestCats", nestCats},
    Pass{"assignLayouts", assignLayouts},
    Pass{"quantizeEdges", quantizeEdges},
    Pass{"shareCatQParams", shareCatQParams, true},
    Pass{"placeCatParts", placeCatParts, true},
    Pass{"fuseConvBlocks", fuseConvBlocks, true},
    Pass{"skipIdleCopies", skipIdleCopies, true},
    Pass{"viewRelativeShifts", viewRelativeShifts, true},
};

void runPasses(NativeGraph& graph, bool isTuned, CacheMode cacheMode) {
  for (const Pass& pass : kPasses) {
    if ((pass.isTunedOnly && !isTuned) || (pass.cacheMode != CacheMode::Any && pass.cacheMode != cacheMode))
      continue;
    pass.run(graph);
    graph.removeDeadCode();
    verifyGraph(graph, pass.name);
  }
}

}  // namespace

void compile(const LoweringJob& job, bool cacheInPlace) {
  const bool isTuned = job.lowering == Lowering::Tuned;
  if (isTuned) {
    for (Method& method : job.program.methods) forwardStores(*method.graph, job.statics);
    simplifyFloatOps(job.program, job.layers, job.statics);
    mergeProjections(job.layers, job.statics);
  }
  const ActivationPlacement placement = placeActivations(job.layers, job.source);
  WeightPacker packer(job.statics, job.source.isOnDevice());
  std::list<NativeGraph> graphs;
  for (Method& method : job.program.methods) {
    Graph& script = *method.graph;
    const auto isQuantizedHere = [&](const Layer& layer) {
      return layer.node && layer.node->owningGraph() == &script && !layer.has(Precision::Float);
    };
    if (std::ranges::none_of(job.layers, isQuantizedHere)) continue;
    privatizeWrites(script);
    NativeGraph& graph = graphs.emplace_back(script, job.layers, job.statics);
    importLayers(graph, placement, isTuned);
    verifyGraph(graph, "import");
    runPasses(graph, isTuned, cacheInPlace ? CacheMode::InPlace : CacheMode::Copied);
    packer.pack(graph);
  }
  tieEmbeddings(graphs, job.statics);
  for (NativeGraph& graph : graphs) {
    verifyGraph(graph, "packing");
    graph.reportDeclines();
    protectResults(graph);
    emitCalls(graph);
    protectViews(graph);
    verifyEmitted(graph.script);
  }
}

}  // namespace jitquant::native
