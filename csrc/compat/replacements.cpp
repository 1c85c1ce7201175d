#include "compat/replacements.h"

namespace jitquant {
namespace {

using Kind = Replacement::Kind;
using Weights = std::vector<std::optional<at::Tensor>>;

std::optional<Module> observerOf(const Instance& instance, const Site& site) {
  const IValue value = slotValue(instance.module, instance.module.type()->getAttributeSlot(site.observer));
  return value.isModule() ? std::optional(value.toModule()) : std::nullopt;
}

// Torch's prepare_jit gives an instance that it never saw called no observers, so it borrows a sibling's.
Instance lenderOf(const ObservedClass& owner, const Site& site) {
  for (const Instance& instance : owner.instances) {
    if (const auto observer = observerOf(instance, site))
      return {joinPath(instance.path, site.observer), *observer};
  }
  fail(describePath(owner.instances[0].path), " has lost its observer '", site.observer, "'");
}

QParams observeAfresh(const Instance& observer, const at::Tensor& weight) {
  const Module copy = observer.module.deepcopy();
  if (copy.find_method("reset_min_max_vals")) callOnce(copy, "reset_min_max_vals");
  return observeOnce(copy, weight, observer.path);
}

bool isEightBits(at::ScalarType dtype) {
  return dtype == at::kQUInt8 || dtype == at::kQInt8;
}

class Chooser {
 public:
  Chooser(const ObservedClass& owner, const ObservedMethod& method, QuantType type,
          IfUncalibrated uncalibrated, Warnings& warnings)
      : owner_(owner),
        method_(method),
        type_(type),
        uncalibrated_(uncalibrated),
        warnings_(warnings),
        weights_(owner.instances.size()) {}

  Replacement choose(size_t index) {
    const Site& site = method_.sites[index];
    const Instance lender = lenderOf(owner_, site);
    Replacement result{Kind::Nothing, specOf(lender.module, lender.path), {}};
    const ObserverSpec& spec = result.spec;
    if (site.role == Role::Table) {
      if (spec.placeholder && spec.tableBits > 0) chooseTable(index, result);
    } else if (site.role == Role::Indices || spec.tableBits > 0) {
      return result;
    } else if (site.role == Role::Activation && (type_ == QuantType::Dynamic || spec.dynamic)) {
      if (isEightBits(spec.dtype)) result.kind = Kind::Triple;
    } else if (spec.dtype == at::kHalf) {
      if (site.role == Role::Weight && isFloatInAll(index)) result.kind = Kind::Float16;
    } else if (!spec.placeholder && c10::isQIntType(spec.dtype) &&
               (type_ == QuantType::Static ? isCalibrated(site) : isFloatInAll(index))) {
      result.kind = Kind::Pair;
      for (size_t i = 0; i < owner_.instances.size(); ++i)
        result.qparams.push_back(qparams(index, i, lender));
    }
    return result;
  }

 private:
  const std::optional<at::Tensor>& weight(size_t site, size_t instance) {
    if (!weights_[instance]) weights_[instance] = observedWeights(method_, owner_.instances[instance].module);
    return (*weights_[instance])[site];
  }

  bool isFloatInAll(size_t site) {
    for (size_t i = 0; i < weights_.size(); ++i) {
      const auto& tensor = weight(site, i);
      if (!tensor || tensor->scalar_type() != at::kFloat || tensor->numel() == 0 ||
          !tensor->isfinite().all().item<bool>())
        return false;
    }
    return true;
  }

  bool isCalibrated(const Site& site) const {
    return uncalibrated_ == IfUncalibrated::Pair ||
           std::ranges::all_of(owner_.instances, [&](const Instance& instance) {
             const auto observer = observerOf(instance, site);
             return !observer || hasSeenData(*observer);
           });
  }

  void chooseTable(size_t site, Replacement& result) {
    if (!isFloatInAll(site)) return;
    result.kind = Kind::Table;
    for (size_t i = 0; i < weights_.size(); ++i) {
      if (weight(site, i)->size(-1) % 2 != 0) result.spec.tableBits = 8;  // two 4-bit values share a byte
    }
  }

  QParams qparams(size_t index, size_t instance, const Instance& lender) {
    const Site& site = method_.sites[index];
    const auto own = observerOf(owner_.instances[instance], site);
    const std::string path = joinPath(owner_.instances[instance].path, site.observer);
    if (!own) {
      const bool hasWeight = site.role == Role::Weight && weight(index, instance);
      return hasWeight ? observeAfresh(lender, *weight(index, instance))
                       : calculateQParams(lender.module, lender.path);
    }
    if (type_ == QuantType::Dynamic) return observeOnce(*own, *weight(index, instance), path);
    if (!hasSeenData(*own))
      warnings_.push_back("observer '" + path +
                          "' saw no data, so its qparams mean nothing: calibrate before converting");
    return calculateQParams(*own, path);
  }

  const ObservedClass& owner_;
  const ObservedMethod& method_;
  QuantType type_;
  IfUncalibrated uncalibrated_;
  Warnings& warnings_;
  std::vector<std::optional<Weights>> weights_;
};

}  // namespace

std::vector<Replacement> chooseReplacements(const ObservedClass& owner, const ObservedMethod& method,
                                            QuantType type, IfUncalibrated uncalibrated, Warnings& warnings) {
  Chooser chooser(owner, method, type, uncalibrated, warnings);
  std::vector<Replacement> replacements;
  for (size_t i = 0; i < method.sites.size(); ++i) replacements.push_back(chooser.choose(i));
  return replacements;
}

}  // namespace jitquant
