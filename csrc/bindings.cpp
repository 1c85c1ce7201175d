// The Python extension. Modules and graphs are the objects of torch's own bindings.
#include <jitquant/jitquant.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "backend/native/native_backend.h"
#include "backend/torch/torch_backend.h"
#include "backend/xnnpack/xnnpack_backend.h"
#include "layers/names.h"
#include "ondevice/prepare.h"
#include "pipeline/batches.h"
#include "pipeline/input_ranges.h"
#include "pipeline/pipeline.h"
#include "pipeline/prepared_format.h"
#include "pipeline/report.h"
#include "pipeline/survey.h"
#include "profiling/timed_module.h"

namespace py = pybind11;
using namespace jitquant;

namespace {

using PyQConfigs = std::map<std::string, std::optional<std::pair<Module, Module>>>;
using PyChoices = std::map<std::string, std::pair<std::string, std::string>>;

// libtorch writes its warnings straight to stderr. They concern calls that we make, not the user's.
class Silence : public c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

// Raises libtorch's errors as ours too, without their C++ backtrace, and warnings as Python's.
template <typename Call>
auto run(const Call& call) {
  Warnings warnings;
  std::optional<decltype(call(warnings))> result;
  try {
    Silence silence;
    const c10::WarningUtils::WarningHandlerGuard guard(&silence);
    result.emplace(call(warnings));
  } catch (const py::error_already_set&) {
    throw;
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& error) {
    const std::string message =
        dynamic_cast<const Error*>(&error) ? error.what() : "libtorch refused the module: " + gist(error);
    PyErr_SetString(py::module_::import("jitquant._base.errors").attr("QuantizationError").ptr(),
                    message.c_str());
    throw py::error_already_set();
  }
  for (const std::string& warning : warnings) {
    if (PyErr_WarnEx(PyExc_UserWarning, warning.c_str(), 2) != 0) throw py::error_already_set();
  }
  return *result;
}

QConfigs toQConfigs(const PyQConfigs& given) {
  QConfigs qconfigs;
  for (const auto& [path, pair] : given)
    qconfigs[path] = pair ? std::optional(QConfig{pair->first, pair->second}) : std::nullopt;
  return qconfigs;
}

Choices toChoices(const PyChoices& given) {
  Choices choices;
  for (const auto& [name, choice] : given) choices[name] = {precisionNamed(choice.first), choice.second};
  return choices;
}

py::list toRows(const std::vector<LayerReport>& layers, const std::vector<std::string>& notFused = {}) {
  py::list rows;
  for (const auto& [name, path, method, op, precision, kernel, reason, bytes] : layers) {
    rows.append(py::make_tuple(name, path, method, op, nameOf(precision), kernel, reason, bytes,
                               notFused.empty() ? "" : notFused.at(rows.size())));
  }
  return rows;
}

void bindPasses(py::module_& core) {
  core.def("insert_quant_dequant",
           [](const Module& module, const std::string& method, bool inplace, bool debug, int type) {
             return run([&](Warnings& warnings) {
               return insertQuantDequant(module, method, inplace, debug, QuantType(type), warnings);
             });
           });
  core.def("insert_quant_dequant_on_device",
           [](const Module& module, const std::string& method, bool inplace, bool debug, int type) {
             return run([&](Warnings& warnings) {
               return insertQuantDequantOnDevice(module, method, inplace, debug, QuantType(type), warnings);
             });
           });
  core.def("replicate_choose_qparams", [](Graph& graph) { replicateChooseQParams(graph); });
  core.def("replicate_quantize", [](Graph& graph) { replicateQuantize(graph); });
  core.def("replicate_dequantize", [](Graph& graph) { replicateDequantize(graph); });
}

void bindBackends(py::module_& core) {
  py::class_<Backend>(core, "Backend");
  py::class_<TorchBackend, Backend>(core, "TorchBackend").def(py::init(&TorchBackend::current));
  py::class_<XnnpackBackend, Backend>(core, "XnnpackBackend").def(py::init<>());
  py::class_<NativeBackend, Backend>(core, "NativeBackend").def(py::init<int64_t, bool>());
}

void bindPipeline(py::module_& core) {
  core.def("prepare", [](const Module& module, const PyQConfigs& qconfigs, int type, bool shareWeights) {
    return run([&](Warnings& warnings) {
      return prepare(module, toQConfigs(qconfigs), QuantType(type), warnings, shareWeights);
    });
  });
  core.def("prepare_tuned", [](const Module& module, int mode, const PyChoices& choices,
                               const std::vector<std::string>& keep, bool hasInputs, const Backend& backend) {
    return run([&](Warnings& warnings) {
      return prepareTuned(module, {Mode(mode), toChoices(choices), keep, hasInputs}, backend, warnings);
    });
  });
  core.def("convert", [](const Module& module, int type, bool debug,
                         const std::vector<std::string>& preserved, const PyChoices& choices) {
    return run([&](Warnings& warnings) {
      return convert(module, QuantType(type), {debug, preserved, toChoices(choices)}, warnings);
    });
  });
  core.def("convert_tuned",
           [](const Module& module, bool debug, const PyChoices& choices, const Backend& backend) {
             return run([&](Warnings& warnings) {
               return convert(module, {debug, {}, toChoices(choices)}, backend, warnings);
             });
           });
  core.def(
      "prepare_on_device", [](const Module& module, const PyQConfigs& qconfigs,
                              const std::vector<std::string>& methods, int type, const Backend& backend) {
        return run([&](Warnings& warnings) {
          return prepareOnDevice(module, toQConfigs(qconfigs), methods, QuantType(type), backend, warnings);
        });
      });
  core.def("fuse_conv_batch_norm", [](const Module& module) {
    return run([&](Warnings& warnings) { return fuseConvBatchNorm(module, warnings); });
  });
  core.def("explain", [](const Module& module) {
    const auto layers = run([&](Warnings&) { return explain(module); });
    return toRows(layers, notFusedIn(module));
  });
  core.def("preview", [](const Module& module, const Backend& backend) {
    return toRows(run([&](Warnings&) { return preview(module, backend); }));
  });
  core.def("too_small_for_per_row", [](const Module& prepared, const Backend& backend) {
    return run([&](Warnings&) { return tooSmallForPerRow(prepared, backend); });
  });
  core.def("folded_layers",
           [](const Module& module) { return toRows(run([&](Warnings&) { return foldedLayers(module); })); });
  core.def("layer_aliases", [](const Module& prepared) { return aliasesIn(bookkeepingOf(prepared)); });
  core.def("op_table", [] {
    py::list rows;
    for (const Op& op : opTable())
      rows.append(py::make_tuple(op.schema, nameOf(op.rule), kernelNameOf(op), op.fusesClamp, op.generation));
    return rows;
  });
}

py::tuple surveyAsTuple(const Module& module, const std::vector<std::string>& keep) {
  constexpr std::array kKinds{"values", "logits", "channel_logits", "probabilities", "odds", "projection"};
  const Survey found = run([&](Warnings& warnings) {
    Survey result = survey(module, keep);
    warnings = result.warnings;
    return result;
  });
  py::list outputs;
  for (const auto& [method, position, kind, axis, isSelected] : found.outputs)
    outputs.append(py::make_tuple(method, position, kKinds.at(static_cast<size_t>(kind)), axis, isSelected));
  return py::make_tuple(found.ported, found.hasState, found.differentiates, outputs);
}

py::list laddersAsRows(const Trial& trial) {
  py::list rows;
  for (const Ladder& ladder : trial.ladders) {
    py::list rungs;
    for (const Rung& rung : ladder.rungs)
      rungs.append(py::make_tuple(nameOf(rung.precision), rung.time, rung.bytes));
    rows.append(py::make_tuple(ladder.layer, ladder.op, ladder.weight, rungs));
  }
  return rows;
}

py::list linksAsRows(const Trial& trial) {
  py::list rows;
  for (const auto& [writer, readers, times] : trial.links)
    rows.append(py::make_tuple(writer, readers, times));
  return rows;
}

void bindTrial(py::module_& core) {
  py::class_<Trial>(core, "Trial")
      .def(py::init([](const Module& prepared, const PyChoices& choices,
                       const std::set<std::string>& stepping, const Backend& backend) {
        return run([&](Warnings&) { return makeTrial(prepared, toChoices(choices), stepping, backend); });
      }))
      .def_readonly("module", &Trial::module)
      .def("ladders", laddersAsRows)
      .def("links", linksAsRows)
      .def("select", &Trial::select)
      .def("energies", &Trial::energies);
}

py::list timedOpsAsRows(const TimedModule& timed) {
  py::list rows;
  for (const auto& [kind, origin] : timed.ops())
    rows.append(
        py::make_tuple(kind, origin.name, origin.layers, origin.notFused, timed.resultOf(rows.size())));
  return rows;
}

void bindTimedModule(py::module_& core) {
  py::class_<TimedModule>(core, "TimedModule")
      .def(py::init([](const Module& module, const std::vector<std::string>& methods) {
        return run([&](Warnings&) { return TimedModule(module, methods); });
      }))
      .def_property_readonly("module", [](const TimedModule& timed) { return timed.module(); })
      .def("ops", timedOpsAsRows)
      .def("take", [](TimedModule& timed) {
        const Times times = timed.take();
        return py::make_tuple(times.nanoseconds, times.calls, times.betweenOps);
      });
}

}  // namespace

PYBIND11_MODULE(_C, core) {
  bindPasses(core);
  bindBackends(core);
  bindPipeline(core);
  bindTrial(core);
  bindTimedModule(core);
  core.def("survey", surveyAsTuple);
  core.def("input_ranges",
           [](const Module& prepared) { return run([&](Warnings&) { return inputRanges(prepared); }); });
  core.def("carry_calibration", carryCalibration);
}
