// plan, Q/DQ, lower: from a calibrated module to one that holds only stock ops.
#include "pipeline/convert.h"

#include "ir/assemble.h"
#include "ir/copy.h"
#include "ir/flatten.h"
#include "ir/fold.h"
#include "lower/lower.h"
#include "ops/table.h"
#include "pipeline/holder.h"
#include "pipeline/report.h"
#include "plan/branches.h"
#include "plan/plan.h"
#include "qdq/insert.h"
#include "qdq/layout.h"
#include "qdq/place.h"
#include "tune/tune.h"

namespace jitquant {
namespace {

constexpr const char* kNotCalibrated =
    "the module was not calibrated: run the prepared module on some typical, non-empty inputs before "
    "converting it";

// Returns the attributes among the names, which the methods must then read at each call.
std::vector<std::string> preserve(Program& program, const std::vector<std::string>& names,
                                  Warnings& warnings) {
  std::vector<std::string> attributes;
  for (const std::string& name : names) {
    if (program.source.find_method(name)) continue;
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
    return std::ranges::count(names, method.name) > 0 && std::ranges::count(preserved, method.name) == 0;
  });
}

void checkSightings(const Layers& layers, const Calibration& calibration, bool required, Warnings& warnings) {
  bool probed = false, ran = false, finite = false;
  const Layer* poisoned = nullptr;
  for (const Layer& layer : layers) {
    for (int64_t probe : layer.probes) {
      const Sightings seen = calibration.sightings(probe);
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

enum class Form { QuantDequant, Kernels, TunedKernels };

Module finish(Program& program, Layers& layers, StaticValues& statics, Form form,
              const AssembleOptions& options) {
  if (form != Form::QuantDequant) {
    lower(program, layers, statics);
    // Without a kernel the result can be exported, which branches on data would prevent.
    if (form == Form::TunedKernels && isAnyQuantized(layers)) tuneLowered(program);
    foldConstants(program);
  }
  Module result = assemble(program, options);
  storeReport(result, layers);
  return result;
}

// One conversion of a module that we prepared.
struct Conversion {
  Conversion(const Module& prepared, const ConvertOptions& options, Warnings& warnings)
      : holder(holderOf(prepared)), settings(settingsIn(holder)), program(prepared) {
    assembly = {.extraAttributes = preserve(program, options.preserved, warnings),
                .overrides = initialStateOf(prepared)};
    dropMethods(program, privateHelpersOf(holder), options.preserved);
    layers = recoverLayers(program, holder);
    statics.emplace(program);
    calibration.emplace(holder, layers);
  }

  void decide(const Choices& choices) { plan(program, layers, settings, choices, &*calibration, *statics); }

  Module build(bool debug) {
    const Form form = debug ? Form::QuantDequant : settings.isTuned() ? Form::TunedKernels : Form::Kernels;
    if (form == Form::TunedKernels) tuneLayers(layers, *calibration, *statics);
    CalibratedSource source(settings, *calibration, *statics);
    placeQuantDequant(program, layers, settings, source, *statics);
    return finish(program, layers, *statics, form, assembly);
  }

  Module holder;
  Settings settings;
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
         (!wasCalled(conversion.holder) || std::ranges::any_of(conversion.layers, isOnMainPath));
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
  Module copy = cloneModule(prepared);
  copy.eval();
  insertQuantDequant(copy, "forward", type, Target::OwnLowering, options.debug, warnings);
  Program program(copy);
  const auto attributes = preserve(program, options.preserved, warnings);
  std::vector<std::string> helpers;
  for (const Method& method : program.methods) {
    if (method.kind == Method::Kind::Plain && isPrivateName(method.name)) helpers.push_back(method.name);
  }
  dropMethods(program, helpers, options.preserved);
  flatten(program, warnings);
  for (Method& method : program.methods) makeResultsContiguous(*method.graph);

  StaticValues statics(program);
  Layers layers = findLayers(program, statics);
  for (Layer& layer : layers) {
    layer.report.precision = type == QuantType::Static ? Precision::Static : Precision::Dynamic;
    if (const Reason reason = guardOf(layer.node, statics)) layer.decline(*reason);
  }
  return finish(program, layers, statics, options.debug ? Form::QuantDequant : Form::Kernels,
                {.extraAttributes = attributes, .shareTensors = true});
}

}  // namespace

Module convert(const Module& prepared, QuantType type, const ConvertOptions& options, Warnings& warnings) {
  if (prepared.hasattr(kReport))
    fail("the module is already converted; it was not prepared, or no longer is");
  if (!prepared.hasattr(kHolder)) return convertFromTorch(prepared, type, options, warnings);
  Conversion conversion(prepared, options, warnings);
  checkSightings(conversion.layers, *conversion.calibration, mustHaveSeenData(conversion), warnings);
  conversion.decide(options.choices);
  const Module result = conversion.build(options.debug);
  warnIfNothingQuantized(conversion.layers, warnings);
  return result;
}

std::vector<LayerReport> preview(const Module& prepared) {
  Warnings ignored;
  Conversion conversion(prepared, {}, ignored);
  plan(conversion.program, conversion.layers, conversion.settings, {}, nullptr, *conversion.statics);
  return reportsOf(conversion.layers);
}

void Trial::select(const std::vector<int64_t>& rows) {
  table.zero_();
  for (int64_t row : rows) table[row][2] = 1;
}

std::vector<std::pair<double, double>> Trial::energies() const {
  std::vector<std::pair<double, double>> result;
  const auto rows = table.accessor<double, 2>();
  for (int64_t row = 0; row < std::ssize(layers); ++row) result.emplace_back(rows[row][0], rows[row][1]);
  return result;
}

Trial makeTrial(const Module& prepared, const Choices& choices) {
  Warnings ignored;
  Conversion conversion(prepared, {}, ignored);
  conversion.decide(choices);
  Trial trial{{}, {}, at::zeros({std::ssize(conversion.layers), kTrialColumns}, at::kDouble)};
  std::unordered_map<Graph*, Value*> tables;
  for (Layer& layer : conversion.layers) {
    if (layer.has(Precision::Float) || hasRule(layer.node, Rule::Scalar)) continue;
    Graph* graph = layer.node->owningGraph();
    Value*& table = tables[graph];
    if (!table) table = Builder::before(graph->nodes().front()).constant(trial.table);
    const auto row = std::ssize(trial.layers);
    trial.layers.push_back(layer.report.name);
    Builder builder = Builder::before(layer.node);
    branchOn(insertSwitch(builder, table, row), layer, *conversion.statics,
             [&](Builder& arm, Value* exact, Value* rounded) {
               insertErrorRecord(arm, exact, rounded, table, row);
             });
  }
  conversion.assembly.shareTensors = true;
  trial.module = conversion.build(false);
  return trial;
}

}  // namespace jitquant
