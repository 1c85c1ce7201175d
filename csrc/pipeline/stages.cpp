#include "pipeline/stages.h"

#include "backend/native/native_backend.h"
#include "backend/torch/torch_backend.h"
#include "compat/sites.h"
#include "ops/table.h"
#include "pipeline/prepared_format.h"
#include "quant/pairs.h"
#include "quant/verify.h"
#include "transforms/canonical/canonicalize.h"
#include "transforms/flatten.h"

namespace jitquant {
namespace {

void requireFloatOps(const Program& program) {
  for (const Method& method : program.methods) {
    for (Node* node : allNodes(*method.graph)) {
      const std::string_view kind = node->kind().toQualString();
      if (isQuantize(node) || isTorchKernel(node) || isNativeCall(node) ||
          kind == "aten::_saturate_weight_to_fp16") {
        fail("the module is already quantized: ", describePath(pathOf(node)), " uses ", kind,
             "; start from the float module");
      }
    }
  }
}

}  // namespace

LearnedRanges takeIn(Program& program, const Backend& backend, Warnings& warnings) {
  if (program.source.hasattr(kBookkeeping) || hasTorchObservers(program.source)) {
    fail("the module is already prepared: pass it to convert_jit, or start from the float module");
  }
  flatten(program, warnings);
  verifyFlat(program);
  requireFloatOps(program);
  LearnedRanges learned = canonicalize(program, !backend.capabilities().has1dUpsampling);
  verifyCanonical(program);
  return learned;
}

void warnOfSaturation(const Layers& layers, const Settings& settings, const Backend& backend,
                      Warnings& warnings) {
  if (!backend.capabilities().fullRangeSaturates) return;
  for (const Layer& layer : layers) {
    if (!layer.has(Precision::Static) || !hasRule(layer.node, Rule::Weighted)) continue;
    const Scheme& scheme = settings.schemes[layer.scheme];
    if (scheme.activation.sevenBits || scheme.weight.sevenBits) continue;
    return warnings.push_back(
        c10::str("the qconfig of ", describePath(layer.report.path),
                 " uses all 8 bits for both activations and weights, which gives wrong sums on x86 CPUs "
                 "without VNNI; use reduce_range=True for one of them if the model will run there"));
  }
}

void finishLowering(const Program& program, Layers& layers) {
  for (Layer& layer : layers) {
    layer.node = nullptr;
    if (!layer.mergedInto) continue;
    layer.report.kernel = layer.mergedInto->report.kernel;
    if (layer.mergedInto->has(Precision::Float)) layer.decline(layer.mergedInto->report.reason);
  }
  verifyLowered(program, layers);
}

}  // namespace jitquant
