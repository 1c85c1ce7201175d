// The on-device variant of InsertQuantDeQuant: a copy of observe_<m> asks the observers for qparams as it
// runs.
#include <jitquant/jitquant.h>

#include "compat/fusible_form.h"
#include "compat/sites.h"
#include "ir/copy.h"
#include "observe/observer.h"

namespace jitquant {
namespace {

constexpr std::string_view kObserve = "observe_";

ObserverSpec checkedSpec(const Module& module, const Site& site) {
  const Module observer = module.attr(site.observer).toModule();
  const ObserverSpec spec = specOf(observer, site.observer);
  if (spec.placeholder) {
    fail("observer '", site.observer, "' is a ", observer.type()->name()->name(),
         ", and a placeholder has no qparams to calculate on the device; jitquant.ondevice.prepare takes "
         "such qconfigs");
  }
  const TypePtr returned =
      observer.get_method("calculate_qparams").function().getSchema().returns()[0].type();
  if (!returned->isSubtypeOf(*c10::TupleType::create({c10::TensorType::get(), c10::TensorType::get()}))) {
    fail("calculate_qparams of observer '", site.observer,
         "' must return a tuple of two tensors (scale, zero_point), not ", returned->repr_str());
  }
  return spec;
}

void replaceByCalls(const Site& site, const ObserverSpec& spec) {
  Builder builder = Builder::before(site.call);
  Value* observer = site.call->input(0);
  Value* result = site.call->input(1);
  if (site.role == Role::Activation || site.role == Role::Weight) {
    QParamValues qparams = qparamsFromCall(builder, observer, "calculate_qparams");
    if (spec.axis) qparams.axis = builder.getAttr(observer, "ch_axis");
    qparams.dtype = builder.getAttr(observer, "dtype");
    result = insertPair(builder, result, qparams);
  }
  site.call->output()->replaceAllUsesWith(result);
  site.call->destroy();
}

}  // namespace

Module insertQuantDequantOnDevice(const Module& module, const std::string& method, bool inplace, bool debug,
                                  QuantType type, Warnings& warnings) {
  if (!method.starts_with(kObserve) || method == kObserve) {
    fail("the on-device pass takes a method of the root module that is named observe_<method>, not '", method,
         "'");
  }
  Module result = inplace ? module : cloneModule(module);
  ObservedMethod observed = findSites(result, method)[0].methods[0];
  observed.method.name = "quantize_" + method.substr(kObserve.size());
  if (result.find_method(observed.method.name))
    fail("the root module already has a method '", observed.method.name, "'");

  for (const Site& site : observed.sites) replaceByCalls(site, checkedSpec(result, site));
  makeFusible(result, observed.method, {}, type, debug, warnings);
  addMethod(result, observed.method);
  return result;
}

}  // namespace jitquant
