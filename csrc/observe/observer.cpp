#include "observe/observer.h"

namespace jitquant {
namespace {

std::optional<int64_t> intAttribute(const Module& module, const char* name) {
  const IValue value = module.attr(name, IValue());
  return value.isInt() ? std::optional(value.toInt()) : std::nullopt;
}

int tableBitsOf(const std::string& customOp, const std::string& path) {
  if (customOp.empty()) return 0;
  if (customOp == "embedding_bag_byte") return 8;
  if (customOp == "embedding_bag_4bit") return 4;
  fail("observer '", path, "' has the unknown custom_op '", customOp,
       "'; the known ones are embedding_bag_byte and embedding_bag_4bit");
}

std::string describe(const IValue& value) {
  return value.type()->repr_str();
}

}  // namespace

bool isObserverType(const c10::ClassType& type) {
  return type.findMethod("calculate_qparams") && type.findMethod("forward") && type.hasAttribute("dtype");
}

ObserverSpec specOf(const Module& observer, const std::string& path) {
  const auto dtype = intAttribute(observer, "dtype");
  if (!isObserverType(*observer.type()) || !dtype || *dtype < 0 ||
      *dtype >= static_cast<int>(at::ScalarType::Undefined)) {
    fail("'", path, "' (", observer.type()->name()->name(),
         ") is not an observer: it needs a dtype, a forward method and an exported calculate_qparams method");
  }
  ObserverSpec spec;
  spec.dtype = static_cast<at::ScalarType>(*dtype);
  const auto scheme = static_cast<at::QScheme>(intAttribute(observer, "qscheme").value_or(0));
  spec.floatZeroPoints = scheme == at::kPerChannelAffineFloatQParams;
  spec.symmetric = scheme == at::kPerTensorSymmetric || scheme == at::kPerChannelSymmetric;
  if (scheme == at::kPerChannelAffine || scheme == at::kPerChannelSymmetric || spec.floatZeroPoints) {
    spec.axis = intAttribute(observer, "ch_axis");
    if (!spec.axis) fail("observer '", path, "' is per channel, but has no ch_axis");
  }
  const IValue customOp = observer.attr("custom_op", IValue());
  const IValue dynamic = observer.attr("is_dynamic", false);
  const auto low = intAttribute(observer, "quant_min"), high = intAttribute(observer, "quant_max");
  spec.placeholder = customOp.isString();
  spec.dynamic = dynamic.isBool() && dynamic.toBool();
  spec.sevenBits = low && high && *low >= -64 && *high - *low <= 128;
  if (spec.placeholder) spec.tableBits = tableBitsOf(customOp.toStringRef(), path);
  if (spec.floatZeroPoints) spec.tableBits = spec.dtype == at::kQUInt4x2 ? 4 : 8;
  return spec;
}

QParams calculateQParams(const Module& observer, const std::string& path) {
  const ObserverSpec spec = specOf(observer, path);
  const std::string subject = "calculate_qparams of observer '" + path + "' ";
  IValue result;
  try {
    result = callOnce(observer, "calculate_qparams");
  } catch (const std::exception& error) {
    fail(subject, "failed: ", gist(error));
  }
  const auto parts = result.isTuple() ? result.toTupleRef().elements().vec() : std::vector<IValue>();
  if (parts.size() != 2 || !parts[0].isTensor() || !parts[1].isTensor()) {
    fail(subject, "must return a tuple of two tensors (scale, zero_point), not ", describe(result));
  }
  QParams qparams{parts[0].toTensor().detach().flatten().to(at::kFloat),
                  parts[1].toTensor().detach().flatten().to(spec.floatZeroPoints ? at::kFloat : at::kInt)};
  const int64_t count = qparams.scale.numel();
  if (count == 0 || count != qparams.zeroPoint.numel() || (!spec.axis && count != 1)) {
    fail(subject, "returned ", count, " scales and ", qparams.zeroPoint.numel(), " zero points, for a ",
         spec.axis ? "per-channel" : "per-tensor", " qscheme");
  }
  if (!(qparams.scale.isfinite() & (qparams.scale > 0)).all().item<bool>()) {
    fail(subject, "returned a scale that is not finite and positive; did calibration see NaN or Inf?");
  }
  const int low = spec.dtype == at::kQInt8 ? -128 : 0;
  const bool eightBits = spec.dtype == at::kQInt8 || spec.dtype == at::kQUInt8;
  if (eightBits && !spec.floatZeroPoints &&
      ((qparams.zeroPoint < low) | (qparams.zeroPoint > low + 255)).any().item<bool>()) {
    fail(subject, "returned a zero point outside the range of ", spec.dtype);
  }
  return qparams;
}

QParams observeOnce(const Module& observer, const at::Tensor& weight, const std::string& path) {
  const at::NoGradGuard noGrad;
  const Module copy = observer.deepcopy();
  try {
    callOnce(copy, "forward", {weight.detach()});
  } catch (const std::exception& error) {
    fail("observer '", path, "' failed on its weight: ", gist(error));
  }
  return calculateQParams(copy, path);
}

bool hasSeenData(const Module& observer) {
  const IValue low = observer.attr("min_val", IValue()), high = observer.attr("max_val", IValue());
  if (!low.isTensor() || !high.isTensor()) return true;
  return low.toTensor().numel() > 0 && !(low.toTensor() > high.toTensor()).all().item<bool>();
}

}  // namespace jitquant
