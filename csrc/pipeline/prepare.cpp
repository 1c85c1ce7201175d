// flatten, plan, observe: from a float module to one that gathers statistics.
#include "backend/torch/torch_backend.h"
#include "ir/assemble.h"
#include "ir/execution.h"
#include "layers/names.h"
#include "ops/activation.h"
#include "ops/table.h"
#include "pipeline/interface.h"
#include "pipeline/pipeline.h"
#include "pipeline/prepared_format.h"
#include "pipeline/stages.h"
#include "quant/plan.h"
#include "transforms/canonical/canonicalize.h"
#include "transforms/fold.h"
#include "transforms/speed/fold_affine.h"
#include "transforms/subnormals.h"
#include "transforms/writes.h"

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

void prepareForBackend(Program& program, const Backend& backend) {
  StaticValues statics(program);
  for (Method& method : program.methods) {
    backend.prepare(*method.graph, statics);
    removeDeadCode(*method.graph);
    privatizeWrites(*method.graph);
  }
}

void markLearnedLayers(Layers& layers, const LearnedRanges& learned, StaticValues& statics) {
  for (Layer& layer : layers) {
    const std::vector<Use> inputs = activationUses(layer.node);
    const auto isLearned = [&](const Use& use) { return learned.of(valueOf(use)).has_value(); };
    layer.hasLearnedQParams = !inputs.empty() && std::ranges::all_of(inputs, isLearned) &&
                              learned.of(fusedOutput(layer.node, statics));
  }
}

Module prepareWith(const Module& module, Settings settings, const TunedOptions& options,
                   const Backend& backend, bool shareWeights, Warnings& warnings) {
  Interface interface{callableSubmodules(module, options.keep), {}, {}};
  Program program(module, interface.callable);
  if (!shareWeights) program.late = rootSettings(module);
  for (const std::string& path : options.keep) {
    if (findSubmodule(module, path)) continue;
    const auto [owner, name] = *findAttribute(module, path);
    program.kept.emplace(owner._ivalue().get(), name);
    interface.settable.push_back(path);
  }
  const LearnedRanges learned = takeIn(program, backend, warnings);
  if (!options.hasInputs && learned.empty()) settings.mode = Mode::Dynamic;
  if (settings.isTuned() && settings.mode != Mode::Dynamic) prepareForBackend(program, backend);
  if (settings.isTuned()) {
    for (StaticValues before(program); Method& method : program.methods) unifyMatmuls(*method.graph, before);
  }

  StaticValues statics(program);
  Layers layers = findLayers(program, statics);
  const Aliases aliases = giveReadableNames(layers, module, statics);
  const Choices choices = withCurrentNames(options.choices, aliases);
  requireLayersNamed(choices, layers);
  assignSchemes(layers, settings);
  if (settings.isTuned()) {
    interface.readable = readableAttributes(program, layers, statics);
    markLearnedLayers(layers, learned, statics);
  }
  std::vector<LayerReport> folded;
  if (settings.isTuned() && learned.empty()) {  // learned qparams are those of the unfolded tensors
    const bool isCalibrated = settings.mode != Mode::Dynamic;
    folded = foldAffineMaps(
        program, layers,
        {.foldsInputs = isCalibrated,
         .hasPerTensorOutputs = isCalibrated && !backend.capabilities().perChannelActivations});
  }
  // For `quantize`, the survey of the float model gives this warning.
  if (const FlushedWeights found = flushTinyWeights(program, statics);
      found.slowTheModel() && !settings.isTuned())
    warnings.push_back(found.describe());
  if (settings.mode != Mode::Dynamic) foldComputedWeights(program, layers, statics);
  plan(program, layers, settings, choices, backend, nullptr, statics);
  warnOfSaturation(layers, settings, backend, warnings);

  Module prepared = assemble(
      program, {.keepTree = true, .keepConstants = settings.isTuned(), .shareTensors = shareWeights});
  Module bookkeeping = attachBookkeeping(prepared, program, settings, interface);
  insertProbes(program, layers, settings, settings.isTuned() && backend.capabilities().feedsErrorsForward,
               learned, statics, bookkeeping, kBookkeeping);
  markLayers(bookkeeping, layers);
  if (settings.isTuned()) watchAttention(program, bookkeeping);
  storeFoldedLayers(bookkeeping, folded);
  storeAliases(bookkeeping, aliases);
  if (shareWeights && (settings.isTuned() || settings.mode == Mode::Static)) {
    runPlainly(prepared);
    for (const std::string& path : interface.callable) runPlainly(*findSubmodule(prepared, path));
  }
  return prepared;
}

}  // namespace

Module prepare(const Module& module, const QConfigs& qconfigs, QuantType type, Warnings& warnings,
               bool shareWeights) {
  return prepareWith(module, settingsFor(module, qconfigs, type), {}, TorchBackend::current(), shareWeights,
                     warnings);
}

Module prepareTuned(const Module& module, Mode mode, const Choices& choices, Warnings& warnings) {
  return prepareTuned(module, {mode, choices}, TorchBackend::current(), warnings);
}

Module prepareTuned(const Module& module, const TunedOptions& options, const Backend& backend,
                    Warnings& warnings) {
  return prepareWith(module, tunedSettings(options.mode), options, backend, true, warnings);
}

}  // namespace jitquant
