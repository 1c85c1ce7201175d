#include "backend/native/pack_weights.h"

#include "ir/marks.h"
#include "quant/error_feedback.h"

namespace jitquant::native {
namespace {

// From one number for each input channel to one for each of the matrices' K columns.
constexpr const char* kByColumn = R"(
def f(values: Tensor, matrices: int, phases: int, taps: int) -> Tensor:
    return values.reshape([matrices, 1, -1]).repeat([phases, 1, taps])
)";

// The quantized values of packed int8 matrices, as [matrices, N, K].
constexpr const char* kUnpack = R"(
def f(packed: Tensor, n: int, k: int) -> Tensor:
    return packed.permute([0, 1, 3, 2, 4]).flatten(3).flatten(1, 2).narrow(1, 0, n).narrow(2, 0, k).float()
)";

// The mean that rounding the weights adds to each output, for bias correction.
constexpr const char* kMeanError = R"(
def f(values: Tensor, scales_and_sums: Tensor, matrices: Tensor, means: Tensor) -> Tensor:
    return ((values * scales_and_sums[0].reshape([values.size(0), -1, 1]) - matrices) * means).sum([2]).flatten()
)";

// See runtime::ChannelRow. An output whose weights are all zero has the smallest normal float for a scale,
// which would make subnormal products, and those are slow.
constexpr const char* kChannelTable = R"(
def f(scales_and_sums: Tensor, scale: float, bias: Tensor, shift: Tensor) -> Tensor:
    scales = (scales_and_sums[0].hardshrink(1e-36) * scale).hardshrink(1e-36)
    return torch.stack([scales, bias.hardshrink(1e-36), scales_and_sums[1], shift])
)";

std::string nameOf(OpKind kind) {
  return runtime::schemaOf(kind).qualifiedName();
}

// [matrices, N, K]
Value* insertMatrices(Value* weight, runtime::Geometry geometry, Builder& builder) {
  if (geometry.dims == 0) return builder.call("aten::unsqueeze", {weight, 0});
  // The padding does not move the weights, so layers that differ only in that share them.
  for (runtime::Window& window : geometry.windows) {
    if (!geometry.transposed) window.before = window.after = 0;
  }
  return markPacking(builder.call(nameOf(OpKind::ArrangeConv), {weight, geometry.fields()}));
}

std::pair<at::Tensor, at::Tensor> roundMatrices(const at::Tensor& given, const runtime::Geometry& geometry,
                                                WeightType type, bool isWeightOnly,
                                                const ErrorFeedback* feedback) {
  using namespace runtime;
  const at::Tensor matrices = given.detach().contiguous();
  const int64_t count = matrices.size(0), n = matrices.size(1), k = matrices.size(2),
                panels = ceilDiv(n, kPanelWidth);
  const at::Tensor bytes =
      geometry.isDepthwise() ? at::empty({k, count}, at::kChar)
      : type == WeightType::Int4
          ? at::empty({count, panels, ceilDiv(k, kInt4GroupSize), kInt4GroupBytes}, at::kByte)
          : at::empty({count, panels, roundUp(k, kKAlignment) / 4, kPanelWidth, 4}, at::kChar);
  const at::Tensor scalesAndSums = at::empty({2, count * n}, at::kFloat);
  const auto target = [&](int64_t matrix) {
    float* scales = scalesAndSums.data_ptr<float>() + matrix * n;
    return PackedMatrix{static_cast<uint8_t*>(bytes.data_ptr()) + matrix * packedBytes(n, k, type), scales,
                        scales + count * n};
  };
  const float* weights = matrices.const_data_ptr<float>();
  if (geometry.isDepthwise()) {
    roundDepthwise(weights, count, k, target(0));
  } else if (isWeightOnly) {
    for (int64_t i = 0; i < count; ++i)
      roundWeightOnly(weights + i * n * k, n, k, geometry.taps(), target(i), feedback);
  } else {
    for (int64_t i = 0; i < count; ++i)
      roundMatrix(weights + i * n * k, n, k, geometry.taps(), type, target(i), feedback);
  }
  return {bytes, scalesAndSums};
}

}  // namespace

std::optional<ErrorFeedback> WeightPacker::feedbackFor(const GemmOp* gemm) const {
  if (!gemm || !gemm->inputCovariance) return std::nullopt;
  const at::Tensor factors = gemm->inputFactors ? statics_.tensor(gemm->inputFactors).value()
                                                : at::ones({gemm->geometry.inputChannels});
  return errorFeedbackFor(*gemm->inputCovariance, factors, gemm->geometry);
}

WeightPacker::Packed WeightPacker::packMatrices(Value* matrices, const runtime::Geometry& geometry,
                                                WeightType type, const GemmOp* gemm, Builder& builder) {
  if (!isOnDevice_ && type != WeightType::Float32) {
    const bool isWeightOnly = gemm && gemm->isWeightOnly;
    auto& [bytes, scalesAndSums] =
        rounded_[{*statics_.identity(matrices), type, geometry.taps(), geometry.isDepthwise(), isWeightOnly}];
    if (!bytes.defined()) {
      const auto feedback = feedbackFor(gemm);
      std::tie(bytes, scalesAndSums) = roundMatrices(statics_.tensor(matrices).value(), geometry, type,
                                                     isWeightOnly, feedback ? &*feedback : nullptr);
    }
    return {builder.constant(bytes), builder.constant(scalesAndSums)};
  }
  if (type == WeightType::Float32 && geometry.isDepthwise())
    return {markPacking(builder.script(
                "def f(matrices: Tensor):\n    return matrices.flatten(1).t().contiguous()", {matrices})),
            builder.constant(at::stack({at::ones({geometry.groups}), at::zeros({geometry.groups})}))};
  const std::vector<TypePtr> two(2, c10::TensorType::get());
  Node* both = geometry.isDepthwise()
                   ? builder.node(nameOf(OpKind::PackDepthwise),
                                  {builder.call("aten::flatten", {matrices, 1, -1})}, two)
                   : builder.node(nameOf(OpKind::PackWeight),
                                  {matrices, static_cast<int64_t>(type), geometry.taps()}, two);
  return {markPacking(both->output(0)), both->output(1)};
}

// `gemm` has the qparams of the input, and is null for a recurrent layer.
void WeightPacker::packLayer(Weights& weights, const runtime::Geometry& geometry, WeightType type,
                             const GemmOp* gemm, Builder builder) {
  const auto byColumn = [&](Value* values) {
    return builder.script(kByColumn, {values, geometry.matrices(), geometry.phases(), geometry.taps()});
  };
  Value* matrices = insertMatrices(weights.weight, geometry, builder);
  if (gemm && gemm->inputFactors)
    matrices = builder.call("aten::mul", {matrices, byColumn(gemm->inputFactors)});
  const auto [packed, scalesAndSums] = packMatrices(matrices, geometry, type, gemm, builder);

  Value* shift =
      builder.script("def f(rows: Tensor):\n    return torch.zeros_like(rows[0])", {scalesAndSums});
  Value* bias = weights.bias
                    ? builder.call("aten::repeat", {weights.bias.get(), std::vector{geometry.phases()}})
                    : shift;
  const bool isStatic = gemm && gemm->isStatic();
  if (isStatic || (gemm && gemm->inputMeans)) {
    Value* values =
        geometry.isDepthwise()
            ? builder.script("def f(packed: Tensor):\n    return packed.t().unsqueeze(1).float()", {packed})
            : builder.script(kUnpack, {packed, geometry.gemmN(), geometry.gemmK()});
    if (isStatic)
      shift = builder.script(
          "def f(values: Tensor, zeros: Tensor):\n    return (values * zeros).sum([2]).flatten()",
          {values, byColumn(gemm->inputZeroPoints)});
    if (gemm->inputMeans) {
      Value* means = gemm->inputMeans.get();
      means =
          byColumn(gemm->inputFactors ? builder.call("aten::div", {means, gemm->inputFactors.get()}) : means);
      bias = builder.call("aten::sub",
                          {bias, builder.script(kMeanError, {values, scalesAndSums, matrices, means}), 1});
    }
  }
  weights.packed = packed;
  weights.channels = markPacking(builder.script(
      kChannelTable, {scalesAndSums, isStatic ? Operand(gemm->inputScale.get()) : 1.0, bias, shift}));
}

void WeightPacker::pack(NativeGraph& graph) {
  for (GemmOp* op : graph.ops<GemmOp>())
    packLayer(op->weights, op->geometry, op->weightType, op, Builder::before(op->node));
  for (RecurrentOp* op : graph.ops<RecurrentOp>()) {
    for (Weights& weights : op->weights)
      packLayer(weights, {}, WeightType::Int8, nullptr, Builder::before(op->node));
  }
  for (LookupOp* op : graph.ops<LookupOp>()) {
    op->packedTable = markPacking(Builder::before(op->node).call(
        nameOf(OpKind::PackTable), {op->table.get(), static_cast<int64_t>(op->weightType)}));
  }
}

}  // namespace jitquant::native
