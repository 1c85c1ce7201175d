#include "pipeline/intake.h"

#include "canon/canonicalize.h"
#include "ir/flatten.h"
#include "ops/guards.h"
#include "ops/table.h"
#include "pipeline/holder.h"
#include "qdq/pairs.h"
#include "qdq/sites.h"

namespace jitquant {
namespace {

void requireFloatOps(const Program& program) {
  for (const Method& method : program.methods) {
    for (Node* node : allNodes(*method.graph)) {
      const std::string_view kind = node->kind().toQualString();
      if (isQuantize(node) || kind.starts_with("quantized::") || kind.starts_with("aten::quantized_") ||
          kind == "aten::_saturate_weight_to_fp16") {
        fail("the module is already quantized: ", describePath(pathOf(node)), " uses ", kind,
             "; start from the float module");
      }
    }
  }
}

}  // namespace

void takeIn(Program& program, bool tuned, Warnings& warnings) {
  if (program.source.hasattr(kHolder) || hasTorchObservers(program.source)) {
    fail("the module is already prepared: pass it to convert_jit, or start from the float module");
  }
  flatten(program, warnings);
  requireFloatOps(program);
  canonicalize(program, tuned);
  for (const Method& method : program.methods) {
    for (Node* node : allNodes(*method.graph)) {
      if (!is(node, "aten::_nested_tensor_from_mask")) continue;
      warnings.push_back(describePath(pathOf(node)) +
                         " was traced with nested tensors, which the int8 kernels do not take, so its "
                         "layers stay in float; script it, or trace it with enable_nested_tensor=False");
    }
  }
}

void warnOfSaturation(const Layers& layers, const Settings& settings, Warnings& warnings) {
  if (engineIs(at::QEngine::QNNPACK)) return;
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

}  // namespace jitquant
