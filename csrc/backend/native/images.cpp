#include "backend/native/images.h"

#include "backend/native/passes.h"
#include "ops/guards.h"
#include "ops/table.h"

namespace jitquant {
namespace {

using runtime::Resampling;

class ImageCaller {
 public:
  ImageCaller(Node* node, int64_t dims, NativeGraph& native)
      : node_(node),
        dims_(dims),
        native_(native),
        builder_(Builder::before(node)),
        name_(functionalName(node)) {}

  Value* call() {
    const Op& op = *opOf(node_);
    if (op.schema == "aten::mean.dim") return mean();
    if (op.family == Family::BatchNorm) return batchNorm();
    if (op.schema == "aten::group_norm" || op.schema == "aten::instance_norm") return groupNorm();
    if (op.spatialDims != dims_) return nullptr;
    if (op.family == Family::Upsample) return upsample();
    if (!name_.starts_with("aten::adaptive")) return pool();
    const auto sizes = perDim("output_size");
    return sizes && std::ranges::min(*sizes) > 0 ? resize(Resampling::Adaptive, *sizes, false) : nullptr;
  }

 private:
  using Ints = std::vector<int64_t>;

  std::optional<Ints> perDim(const char* name, const std::optional<Ints>& usual = {}) const {
    Value* value = argument(node_, name);
    const auto given = !value                          ? Ints()
                       : native_.statics.isLate(value) ? std::nullopt
                                                       : native_.statics.ints(value);
    if (!given || std::ssize(*given) == dims_) return given;
    return given->empty()       ? usual
           : given->size() == 1 ? std::optional(Ints(dims_, given->front()))
                                : std::nullopt;
  }

  Value* resize(Resampling kind, const Operand& sizes, bool areFactors) {
    return insertWithEpilogue(builder_, "jitquant::resize",
                              {node_->input(0), IValue(), dims_, codeOf(kind), sizes, areFactors, false});
  }

  Value* pool() {
    const auto size = perDim("kernel_size"), stride = perDim("stride", size), padding = perDim("padding"),
               dilation = perDim("dilation", Ints(dims_, 1));
    Value* countsPadding = argument(node_, "count_include_pad");
    if (!size || !stride || !padding || !dilation || (countsPadding && !native_.number(countsPadding)))
      return nullptr;
    runtime::Geometry geometry{.dims = dims_};
    for (int64_t d = 0; d < dims_; ++d) {
      if (2 * (*padding)[d] > (*size)[d]) return nullptr;
      geometry.windows[runtime::kAxes - dims_ + d] = {(*size)[d], (*stride)[d], (*dilation)[d], (*padding)[d],
                                                      (*padding)[d]};
    }
    if (!geometry.isValid()) return nullptr;
    const Ints fields = geometry.fields();
    const Resampling kind = !countsPadding                       ? Resampling::Max
                            : native_.number(countsPadding) == 1 ? Resampling::Average
                                                                 : Resampling::AverageInside;
    return insertWithEpilogue(builder_, "jitquant::pool",
                              {node_->input(0), IValue(), codeOf(kind),
                               Ints(fields.begin() + runtime::Geometry::kLeadingFields, fields.end()),
                               argument(node_, "ceil_mode")});
  }

  // The op's own, or `usual` for each channel if it has none.
  Value* perChannel(const char* name, int64_t channels, double usual) {
    Value* value = argument(node_, name);
    if (isNone(value, native_.statics)) return builder_.constant(at::full({channels}, usual, at::kFloat));
    return native_.vectorWidth(value) == channels ? builder_.unwrap(value) : nullptr;
  }

  Value* normalize(const Operand& groups, Value* gains, Value* offsets) {
    return insertWithEpilogue(builder_, "jitquant::group_norm",
                              {node_->input(0), IValue(), dims_, groups,
                               insertAffine(builder_, gains, offsets), argument(node_, "eps")});
  }

  // The runtime needs a batch dimension. Without one, the op's own weights would not fit either.
  Value* groupNorm() {
    const auto extents = native_.shapes.extentsOf(node_->input(0));
    auto channels = native_.vectorWidth(argument(node_, "weight"));
    if (!channels && extents && std::ssize(*extents) == dims_ + 2) channels = (*extents)[1].number();
    if (!channels) return nullptr;
    Value *gains = perChannel("weight", *channels, 1), *offsets = perChannel("bias", *channels, 0),
          *groups = argument(node_, "num_groups");
    if (!gains || !offsets || (groups && !(native_.number(groups) >= 1))) return nullptr;
    return normalize(groups ? Operand(groups) : *channels, gains, offsets);
  }

  Value* batchNorm() {
    const auto channels = native_.vectorWidth(argument(node_, "running_mean"));
    if (!channels || native_.vectorWidth(argument(node_, "running_var")) != channels ||
        !native_.number(argument(node_, "eps")))
      return nullptr;
    Value *gains = perChannel("weight", *channels, 1), *offsets = perChannel("bias", *channels, 0);
    if (!gains || !offsets) return nullptr;
    gains = builder_.script(
        "def f(gains: Tensor, variances: Tensor, eps: float):\n    return gains * (variances + eps).rsqrt()",
        {gains, perChannel("running_var", *channels, 1), argument(node_, "eps")});
    return normalize(
        0, gains,
        builder_.call("aten::addcmul", {offsets, perChannel("running_mean", *channels, 0), gains, -1}));
  }

  Value* mean() {
    auto dims = native_.statics.ints(node_->input(1));
    const auto keeps = native_.number(node_->input(2));
    if (!dims || !keeps || std::ssize(*dims) != dims_) return nullptr;
    for (int64_t& dim : *dims) dim -= dim < 0 ? 0 : dims_ + 2;
    std::ranges::sort(*dims);
    if (!std::ranges::equal(*dims, std::views::iota(-dims_, int64_t{0}))) return nullptr;
    Value* result = resize(Resampling::Adaptive, Ints(dims_, 1), false);
    return *keeps != 0 ? result : builder_.call("aten::flatten", {result, -dims_ - 1, -1});
  }

  // With a factor that is no whole number, torch picks its pixels by rules that differ among its own kernels.
  Value* upsample() {
    Value *corners = argument(node_, "align_corners"), *sizes = node_->input(1);
    if (corners && !native_.number(corners)) return nullptr;
    const Resampling kind = !corners                       ? Resampling::Nearest
                            : native_.number(corners) == 1 ? Resampling::LinearAligned
                                                           : Resampling::Linear;
    const auto scales = node_->inputs().slice(corners ? 3 : 2);
    if (std::ranges::all_of(scales, [&](Value* scale) { return isNone(scale, native_.statics); }))
      return sizes->type()->kind() == c10::TypeKind::ListType ? resize(kind, sizes, false) : nullptr;
    const auto given = isNone(sizes, native_.statics) && !native_.statics.isLate(scales[0])
                           ? native_.statics.get(scales[0])
                           : std::nullopt;
    if (!given || !given->isDoubleList()) return nullptr;
    Ints factors;
    for (const double factor : given->toDoubleVector()) {
      if (!(factor >= 1 && factor <= 1024) || factor != std::floor(factor)) return nullptr;
      factors.push_back(static_cast<int64_t>(factor));
    }
    return resize(kind, factors, true);
  }

  Node* node_;
  const int64_t dims_;
  NativeGraph& native_;
  Builder builder_;
  const std::string name_;
};

Value* callConcatenation(Node* node, NativeGraph& native) {
  Node* list = node->input(0)->node();
  const auto dim = native.number(node->input(1));
  if (!dim || list->kind() != prim::ListConstruct || std::ssize(list->inputs()) > runtime::kMaxCatParts ||
      !soleUser(list->output()))
    return nullptr;
  const auto parts = list->inputs();
  const auto image = std::ranges::find_if(parts, [](Value* part) { return imageDimsOf(part).has_value(); });
  if (image == parts.end()) return nullptr;
  const int64_t dims = *imageDimsOf(*image);
  const auto fits = [&](Value* part) {
    if (!native.staysUntil(part, list, node)) return false;
    // The kernel does not pass over an empty vector.
    const auto extents = native.shapes.extentsOf(part);
    return imageDimsOf(part) ? imageDimsOf(part) == dims
                             : native.shapes.isFloat32(part) && extents && extents->size() > 1;
  };
  if ((dim != 1 && dim != -dims - 1) || !std::ranges::all_of(list->inputs(), fits)) return nullptr;
  Builder builder = Builder::before(node);
  std::vector<Operand> arguments(parts.begin(), parts.end());
  arguments.resize(runtime::kMaxCatParts, IValue());
  arguments.insert(arguments.end(), {IValue(), dims, node->input(1)});
  return insertWithEpilogue(builder, "jitquant::cat", arguments);
}

}  // namespace

Node* callImageOp(Node* node, NativeGraph& native) {
  const Op* op = opOf(node);
  if (!op || op->rule == Rule::Weighted || node->outputs().size() != 1 || node->inputs().empty() ||
      guardOf(node, native.statics))
    return nullptr;
  Value* result = nullptr;
  if (op->family == Family::Concat) {
    if (native.records.contains(node)) result = callConcatenation(node, native);
  } else if (const auto dims = imageDimsOf(node->input(0))) {
    result = ImageCaller(node, *dims, native).call();
  }
  if (!result) return nullptr;
  Node* call = hasEpilogue(result->node()) ? result->node() : result->node()->input(0)->node();
  native.noteTakenIn(node, call);
  native.replace(node->output(), result);
  return call;
}

}  // namespace jitquant
