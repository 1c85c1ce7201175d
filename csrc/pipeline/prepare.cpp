// flatten, plan, observe: from a float module to one that gathers statistics.
#include <jitquant/jitquant.h>

#include "ir/assemble.h"
#include "ir/execution.h"
#include "ir/fold.h"
#include "ops/table.h"
#include "pipeline/holder.h"
#include "pipeline/intake.h"
#include "plan/plan.h"

namespace jitquant {
namespace {

// Convert may be asked to preserve these, so their values must not be built into the code yet.
std::set<Slot> rootSettings(const Module& root) {
  std::set<Slot> slots;
  for (const auto& [name, value] : root.named_attributes(/*recurse=*/false)) {
    if (!value.isModule() && name != "training") slots.emplace(root._ivalue().get(), name);
  }
  return slots;
}

// So that calibration does not fold each batch norm again at each call.
void foldComputedWeights(Program& program, const Layers& layers, StaticValues& statics) {
  Folder folder(statics);
  for (const Layer& layer : layers) {
    if (opOf(layer.node)->family != Family::Conv) continue;
    for (size_t input : {1, 2}) {
      if (layer.node->input(input)->node()->kind() != prim::GetAttr) folder.fold(layer.node->input(input));
    }
  }
  for (Method& method : program.methods) removeDeadCode(*method.graph);
}

void requireLayersNamed(const Choices& choices, const Layers& layers) {
  std::vector<std::string> names;
  for (const Layer& layer : layers) names.push_back(layer.report.name);
  const std::set<std::string> known(names.begin(), names.end());
  for (const std::string& name : std::views::keys(choices)) {
    if (!known.contains(name)) fail("the model has no layer '", name, "'", suggestion(name, names));
  }
}

Module prepareWith(const Module& module, const Settings& settings, const Choices& choices, bool shareWeights,
                   Warnings& warnings) {
  Program program(module);
  if (!shareWeights) program.late = rootSettings(module);
  takeIn(program, settings.isTuned() && settings.mode != Mode::Dynamic, warnings);
  StaticValues statics(program);
  Layers layers = findLayers(program, statics);
  requireLayersNamed(choices, layers);
  assignSchemes(layers, settings);
  if (settings.mode != Mode::Dynamic) foldComputedWeights(program, layers, statics);
  plan(program, layers, settings, choices, nullptr, statics);
  warnOfSaturation(layers, settings, warnings);

  Module prepared = assemble(program, {.keepTree = true, .shareTensors = shareWeights});
  Module holder = attachHolder(prepared, program, settings);
  insertProbes(program, layers, settings, statics, holder, kHolder);
  markLayers(holder, layers);
  if (shareWeights && (settings.isTuned() || settings.mode == Mode::Static)) runPlainly(prepared);
  return prepared;
}

}  // namespace

Module prepare(const Module& module, const QConfigs& qconfigs, QuantType type, Warnings& warnings,
               bool shareWeights) {
  return prepareWith(module, settingsFor(module, qconfigs, type), {}, shareWeights, warnings);
}

Module prepareTuned(const Module& module, Mode mode, const Choices& choices, Warnings& warnings) {
  return prepareWith(module, tunedSettings(mode), choices, true, warnings);
}

}  // namespace jitquant
