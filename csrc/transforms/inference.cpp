#include "transforms/inference.h"

#include "ir/builder.h"

namespace jitquant {

void stopObserving(Program& program, Warnings& warnings) {
  bool wasOn = false;
  for (Method& method : program.methods) {
    for (Node* node : allNodes(*method.graph)) {
      const bool isSwitch = node->kind() == prim::GetAttr && node->s(attr::name) == "observer_enabled";
      const auto owner = isSwitch ? moduleAt(node->input(), program.source) : std::nullopt;
      if (!owner || !owner->hasattr("fake_quant_enabled") || !isTensor(node->output())) continue;
      const at::Tensor flag = owner->attr("observer_enabled").toTensor();
      wasOn |= flag.any().item<bool>();
      replaceNode(node, Builder::before(node).constant(at::zeros_like(flag)));
    }
  }
  if (wasOn) {
    warnings.emplace_back(
        "the observers of quantization-aware training were still on; the result keeps the ranges that they "
        "have now");
  }
}

void checkSource(const Program& program, Warnings& warnings) {
  std::optional<std::string> training;
  forEachModule(program.source, [&](const std::string& path, const Module& module) {
    for (size_t slot = 0; slot < module.type()->numAttributes(); ++slot) {
      const IValue value = slotValue(module, slot);
      const std::string& name = module.type()->getAttributeName(slot);
      if (name == "training" && value.isBool() && value.toBool() && !training &&
          !path.starts_with("_jitquant"))
        training = path;
      if (value.isTensor() && value.toTensor().defined() && !value.toTensor().is_cpu()) {
        fail("'", joinPath(path, name), "' is on device ", value.toTensor().device(),
             ", but int8 kernels run on the CPU: call .cpu() on the module, or load it with "
             "map_location='cpu'");
      }
    }
  });
  if (training)
    warnings.push_back(describePath(*training) + " is in training mode; the result behaves as in eval mode");
}

void warnIfTracedInTraining(const Program& program, Warnings& warnings) {
  for (const Method& method : program.methods) {
    for (Node* node : allNodes(*method.graph)) {
      const bool updatesNorm = is(node, "aten::batch_norm") && !argument(node, "running_mean")->mustBeNone();
      Value* flag = updatesNorm                 ? argument(node, "training")
                    : is(node, "aten::dropout") ? node->input(2)
                                                : nullptr;
      if (!flag || torch::jit::constant_as<bool>(flag) != true) continue;
      warnings.push_back(c10::str("training mode is fixed in the code of ", describePath(pathOf(node)), " (",
                                  node->kind().toQualString(),
                                  ") and is kept; if that is not meant, trace the model in eval mode"));
      return;
    }
  }
}

}  // namespace jitquant
