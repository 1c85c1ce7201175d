#include "tune/tune.h"

namespace jitquant {

void tuneLayers(Layers& layers, const Calibration& calibration, StaticValues& statics) {
  multiplyShortConvs(layers, calibration, statics);
  foldFactors(layers, statics);
  mergeProjections(layers, statics);
}

void tuneLowered(Program& program) {
  StaticValues statics(program);
  for (Method& method : program.methods) {
    Graph& graph = *method.graph;
    removeIdleOps(graph, statics);
    simplifySharedMasks(graph, statics);
    fuseAttention(graph, statics);
    poolChannelsLast(graph);
    activateInPlace(graph);
    keepChannelsLast(graph, statics);
    interleaveImages(graph, statics);
    fuseResiduals(graph, statics);
    removeDeadCode(graph);
  }
}

}  // namespace jitquant
