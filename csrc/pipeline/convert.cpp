// plan and lower: from a calibrated module to one that calls a backend's kernels.
#include "compat/adopt.h"
#include "ir/assemble.h"
#include "layers/names.h"
#include "layers/origins.h"
#include "ops/table.h"
#include "pipeline/pipeline.h"
#include "pipeline/prepared_format.h"
#include "pipeline/report.h"
#include "pipeline/stages.h"
#include "quant/plan.h"
#include "quant/qparam_sources.h"
#include "transforms/flatten.h"
#include "transforms/fold.h"

namespace jitquant {
namespace {

constexpr const char* kNotCalibrated =
    "the module was not calibrated: run the prepared module on some typical, non-empty inputs before "
    "converting it";

// Returns the attributes among the names, which the methods must then read at each call.
std::vector<std::string> preserve(Program& program, const std::vector<std::string>& names,
                                  const std::vector<std::string>& callable, Warnings& warnings) {
  std::vector<std::string> attributes;
  for (const std::string& name : names) {
    if (program.source.find_method(name) || std::ranges::count(callable, name) > 0) continue;
    const auto found = findAttribute(program.source, name);
    if (!found)
      fail("preserved_attrs has '", name, "', which is neither a method nor an attribute of the module");
    attributes.push_back(name);
    if (found->first.attr(found->second).isModule()) {
      warnings.push_back(
          "'" + name +
          "' keeps its attributes, but not its methods: export a method of the root that calls it");
      continue;
    }
    program.kept.emplace(found->first._ivalue().get(), found->second);
    if (name != found->second)
      warnings.push_back(
          "'" + name + "' is kept, but only changes to the root's own attributes are sure to reach the code");
  }
  return attributes;
}

// They have been inlined, and would keep float weights alive.
void dropMethods(Program& program, const std::vector<std::string>& names,
                 const std::vector<std::string>& preserved) {
  std::erase_if(program.methods, [&](const Method& method) {
    return method.owner.empty() && std::ranges::count(names, method.name) > 0 &&
           std::ranges::count(preserved, method.name) == 0;
  });
}

void checkSeenValues(const Layers& layers, const Calibration& calibration, bool required,
                     Warnings& warnings) {
  bool probed = false, ran = false, finite = false;
  const Layer* poisoned = nullptr;
  for (const Layer& layer : layers) {
    for (int64_t probe : layer.probes) {
      const SeenValues seen = calibration.seenValues(probe);
      probed = true;
      ran |= seen.floats || seen.otherDtype || seen.nonFinite;
      finite |= seen.floats || seen.otherDtype;
      if (seen.nonFinite && !poisoned && hasRule(layer.node, Rule::Weighted)) poisoned = &layer;
    }
  }
  if (probed && !ran && required) fail(kNotCalibrated);
  if (ran && !finite) fail("calibration saw no finite values, only NaN or Inf");
  if (poisoned)
    warnings.push_back("calibration ignored values that are not finite (NaN or Inf), first at '" +
                       poisoned->report.name + "'");
}

// What tensors that depend only on weights may add to a file: a sixteenth of its 8-bit weights. The biases of
// all of Swin-T's windows take a twentieth.
size_t spareBytesFor(const Layers& layers) {
  constexpr int64_t kShare = 16;
  std::map<std::string, int64_t> bytesByPath;  // a layer may be called several times
  for (const Layer& layer : layers) {
    if (!layer.has(Precision::Float)) bytesByPath[layer.report.path] = layer.report.weightBytes / 4;
  }
  const auto bytes = std::views::values(bytesByPath);
  return std::reduce(bytes.begin(), bytes.end()) / kShare;
}

// A sum or product with a number is a layer because some backends have an int8 kernel for it. On the others
// it is a pointwise op like any other.
std::set<std::string> scalarOpsWithoutKernel(const Layers& layers, const Backend& backend) {
  std::set<std::string> names;
  for (const Layer& layer : layers) {
    if (hasRule(layer.node, Rule::Scalar) && backend.lacksKernel(layer.node, formatOf(Precision::Static)))
      names.insert(layer.report.name);
  }
  return names;
}

// The `optional` layers are listed only if a kernel took them in, or the backend has a note on them.
Module withReport(Program& program, const Layers& layers, const AssembleOptions& options,
                  const std::set<std::string>& optional = {}) {
  const IValue origins = recordOrigins(program, layers);
  Module result = assemble(program, options);
  Layers listed = layers;
  std::erase_if(listed, [&](const Layer& layer) {
    return optional.contains(layer.report.name) && layer.has(Precision::Float) && layer.notFused.empty();
  });
  storeReport(result, listed);
  storeOrigins(result, origins);
  return result;
}

// One conversion of a module that we prepared.
struct Conversion {
  Conversion(const Module& prepared, const ConvertOptions& options, const Backend& backend,
             Warnings& warnings)
      : backend(backend),
        bookkeeping(bookkeepingOf(prepared)),
        settings(settingsIn(bookkeeping)),
        interface(interfaceIn(bookkeeping)),
        program(prepared, interface.callable) {
    assembly = {.extraAttributes = preserve(program, options.preserved, interface.callable, warnings),
                .keepConstants = settings.isTuned(),
                .overrides = initialStateOf(prepared)};
    Warnings ignored;
    for (const auto& paths : {interface.readable, preserve(program, interface.settable, {}, ignored)})
      assembly.extraAttributes.insert(assembly.extraAttributes.end(), paths.begin(), paths.end());
    dropMethods(program, privateHelpersOf(bookkeeping), options.preserved);
    layers = recoverLayers(program, bookkeeping);
    statics.emplace(program);
    calibration.emplace(bookkeeping, layers);
  }

  void decide(const Choices& choices) {
    plan(program, layers, settings, withCurrentNames(choices, aliasesIn(bookkeeping)), backend, &*calibration,
         *statics);
  }

  Module build(bool debug) {
    const Lowering lowering = debug                ? Lowering::Debug
                              : settings.isTuned() ? Lowering::Tuned
                                                   : Lowering::Plain;
    const std::set<std::string> optional = scalarOpsWithoutKernel(layers, backend);
    CalibratedSource source(layers, settings, *calibration, *statics);
    backend.lower({program, layers, settings, source, *statics, lowering});
    if (!debug) {
      finishLowering(program, layers);
      foldConstants(program, assembly.extraAttributes, settings.isTuned() ? spareBytesFor(layers) : 0);
    }
    if (const auto mark = isAnyQuantized(layers) ? backend.requirement(program) : std::nullopt)
      program.methods.insert(program.methods.begin(), *mark);
    return withReport(program, layers, assembly, optional);
  }

  const Backend& backend;
  Module bookkeeping;
  Settings settings;
  Interface interface;
  Program program;
  AssembleOptions assembly;
  Layers layers;
  std::optional<StaticValues> statics;
  std::optional<Calibration> calibration;
};

// Calibration may rightly see nothing if it ran, and every observed layer lies off forward's main path.
bool mustHaveSeenData(const Conversion& conversion) {
  const auto isOnMainPath = [](const Layer& layer) {
    return !layer.probes.empty() && layer.report.method == "forward" &&
           !layer.node->owningBlock()->owningNode();
  };
  return !conversion.settings.isTuned() &&
         (!wasCalled(conversion.bookkeeping) || std::ranges::any_of(conversion.layers, isOnMainPath));
}

void requireSomeData(const Module& prepared) {
  bool gathers = false, seen = false;
  forEachModule(prepared, [&](const std::string&, const Module& module) {
    if (!isObserverType(*module.type()) || module.hasattr("custom_op")) return;
    gathers = true;
    seen |= hasSeenData(module);
  });
  if (gathers && !seen) fail(kNotCalibrated);
}

Module convertFromTorch(const Module& prepared, QuantType type, const ConvertOptions& options,
                        Warnings& warnings) {
  if (type == QuantType::Static) requireSomeData(prepared);
  const TorchBackend backend = TorchBackend::current();
  Program program(withPairsForObservers(prepared, type, backend, warnings));
  const auto attributes = preserve(program, options.preserved, {}, warnings);
  std::vector<std::string> helpers;
  for (const Method& method : program.methods) {
    if (method.kind == Method::Kind::Plain && isPrivateName(method.name)) helpers.push_back(method.name);
  }
  dropMethods(program, helpers, options.preserved);
  flatten(program, warnings);
  StaticValues statics(program);
  Layers layers;
  const Placement placement = adoptPairs(program, layers, backend, statics);
  if (!options.debug) {
    backend.lowerPlacement(program, layers, placement, Lowering::Plain, statics);
    finishLowering(program, layers);
    foldConstants(program, {});
  }
  return withReport(program, layers, {.extraAttributes = attributes, .shareTensors = true});
}

}  // namespace

Module convert(const Module& prepared, QuantType type, const ConvertOptions& options, Warnings& warnings) {
  if (prepared.hasattr(kReport))
    fail("the module is already converted; it was not prepared, or no longer is");
  if (!prepared.hasattr(kBookkeeping)) return convertFromTorch(prepared, type, options, warnings);
  return convert(prepared, options, TorchBackend::current(), warnings);
}

Module convert(const Module& prepared, const ConvertOptions& options, const Backend& backend,
               Warnings& warnings) {
  Conversion conversion(prepared, options, backend, warnings);
  checkSeenValues(conversion.layers, *conversion.calibration, mustHaveSeenData(conversion), warnings);
  conversion.decide(options.choices);
  const Module result = conversion.build(options.debug);
  warnIfNothingQuantized(conversion.layers, warnings);
  return result;
}

std::vector<LayerReport> preview(const Module& prepared, const Backend& backend) {
  Warnings ignored;
  Conversion conversion(prepared, {}, backend, ignored);
  plan(conversion.program, conversion.layers, conversion.settings, {}, backend, nullptr, *conversion.statics);
  return reportsOf(conversion.layers);
}

Trial makeTrial(const Module& prepared, const Choices& choices, const std::set<std::string>& stepping,
                const Backend& backend) {
  Warnings ignored;
  Conversion conversion(prepared, {}, backend, ignored);
  conversion.decide(choices);
  Trial trial(laddersOf(conversion.layers, stepping, conversion.settings, backend, *conversion.calibration,
                        *conversion.statics));
  trial.links =
      linksOf(conversion.layers, trial.ladders, backend, *conversion.calibration, *conversion.statics);
  trial.insertSwitches(conversion.layers, *conversion.statics);
  conversion.assembly.shareTensors = true;
  trial.module = conversion.build(false);
  return trial;
}

}  // namespace jitquant
