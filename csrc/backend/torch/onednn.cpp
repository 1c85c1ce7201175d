#include "backend/torch/onednn.h"

#include <numeric>

#include "backend/torch/margins.h"
#include "quant/pairs.h"

namespace jitquant {
namespace {

// An AMX tile has 16 outputs, and rows of 64 weights in groups of 4.
constexpr int64_t kTileOutputs = 16, kTileK = 64, kKGroup = 4;

// Moves the values by one, away from their larger end, unless they have a zero point already. At the other
// end a weight may lose a step: to stay in int8, or if two that summed to at most 128 would no longer.
constexpr const char* kShift = R"(
def f(weights: Tensor, zero_point: int) -> Tuple[Tensor, int]:
    values = weights.to(3)
    shift = int(zero_point == 0) * (1 - 2 * int(int(values.max() + values.min()) > 0))
    largest = (values * shift).flatten().topk(min(values.numel(), 2))[0]
    limit = min(max(127 - int(largest[-1]), 64) + 127 * int(int(largest.sum()) > 128), 127)
    excess = (values * shift + 1 - limit).clamp(min=0)
    return (values + shift - excess * shift).to(1), zero_point + shift
)";

// One channel with a zero point is enough. The one with the narrowest range is the least likely to lose a
// step.
constexpr const char* kNarrowestChannel = R"(
def f(weight: Tensor) -> Tuple[Tensor, Tensor, int]:
    rows = weight.int_repr().flatten(1).to(3)
    channel = (rows.amax([1]) - rows.amin([1])).argmin().reshape([1])
    zero_point = int(weight.q_per_channel_zero_points().index_select(0, channel))
    return channel, weight.int_repr().index_select(0, channel), zero_point
)";
constexpr const char* kWithChannel = R"(
def f(weight: Tensor, channel: Tensor, values: Tensor, zero_point: int) -> Tensor:
    zero_points = weight.q_per_channel_zero_points().index_fill(0, channel, zero_point)
    return torch._make_per_channel_quantized_tensor(weight.int_repr().index_copy(0, channel, values),
                                                    weight.q_per_channel_scales(), zero_points, 0)
)";

constexpr const char* kPerChannel = R"(
def f(weight: Tensor) -> Tensor:
    scales = torch.full([weight.size(0)], weight.q_scale(), dtype=7)
    zero_points = torch.full([weight.size(0)], weight.q_zero_point(), dtype=4)
    return torch._make_per_channel_quantized_tensor(weight.int_repr(), scales, zero_points, 0)
)";

constexpr const char* kMissing =
    "def f(x: Tensor, dim: int, size: int):\n    return max(size - x.size(dim), 0)";

int64_t spanOf(const Conv& conv, int64_t axis) {
  return conv.dilation[axis] * (conv.window[axis] - 1) + 1;
}

// oneDNN runs a plain depthwise convolution without AMX.
bool mayUseAmx(const Conv& conv) {
  return !conv.transposed && !(conv.isDepthwise() && conv.outputChannels == conv.groups);
}

// With few channels, oneDNN joins neighbouring taps into one K: a whole row of the window below 32 channels,
// and those of one stride below 64. It misreads the weights if that K fills several tiles exactly.
bool joinsTapsWrongly(const Conv& conv) {
  const int64_t channels = conv.inputChannels / conv.groups, last = conv.dims - 1;
  if (channels % kKGroup != 0 || channels >= kTileK) return false;
  const int64_t row = conv.window[conv.window[last] == 1 && last > 0 ? last - 1 : last];
  const int64_t k = channels * (channels < kTileK / 2 ? row : std::gcd(conv.window[last], conv.stride[last]));
  return k > kTileK && k % kTileK == 0;
}

// Windows that leave out planes of a volume.
bool skipsPlanes(const Conv& conv) {
  return conv.dims == 3 && conv.stride[0] > conv.window[0] && std::ranges::max(conv.window) > 1;
}

// A window of one plane can run on just the planes that it reads.
Conv onOwnPlanes(Conv conv) {
  if (skipsPlanes(conv) && conv.window[0] == 1 && conv.padding[0] == 0) conv.stride[0] = 1;
  return conv;
}

// oneDNN's buffer of input rows is too small for these.
bool overrunsBuffer(const Conv& conv) {
  const bool stridesOverRows = std::ranges::any_of(conv.stride | std::views::take(conv.dims - 1),
                                                   [](int64_t stride) { return stride > 1; });
  return skipsPlanes(conv) || (stridesOverRows && std::ranges::max(conv.dilation) > 1);
}

// No trial with narrower groups was wrong for its groups alone.
bool hasWideGroups(const Conv& conv) {
  return conv.groups > 1 && conv.outputChannels / conv.groups > kTileOutputs;
}

// No trial of such a convolution was wrong for a short axis alone.
bool isPlain(const Conv& conv) {
  return conv.groups == 1 && std::ranges::max(conv.stride) == 1 && std::ranges::max(conv.dilation) == 1;
}

// With several threads, oneDNN raises on some input sizes, as it cannot repack these weights.
bool cannotRepack(const Conv& conv) {
  const int64_t channels = conv.inputChannels / conv.groups;
  return hasWideGroups(conv) && channels > kTileK && channels % kTileK != 0;
}

// Whether oneDNN can miscount the input's zero point in the padding of an axis before the last.
bool miscountsPadding(const Conv& conv, int64_t axis) {
  return axis < conv.dims - 1 && (conv.padding.back() == 0 || conv.dilation[axis] > 1);
}

// The size from which oneDNN is right on this axis.
int64_t minSizeOf(const Conv& conv, int64_t axis, bool avoidsShortAxes) {
  const int64_t padding = conv.padding[axis], twoWindows = spanOf(conv, axis) + conv.stride[axis];
  if (avoidsShortAxes && padding > 0) return twoWindows;
  if (axis == conv.dims - 1 && conv.stride[axis] > 1) return twoWindows - 2 * padding;  // two columns
  return conv.dims == 3 && axis == 0 && padding > 0 ? 2 : 1;
}

std::vector<Operand> outputsOf(Value* tuple) {
  return {tuple->node()->inputs().begin(), tuple->node()->inputs().end()};
}

}  // namespace

Value* withZeroPoint(Builder& builder, Value* weight) {
  if (!is(weight->node(), "aten::quantize_per_channel")) weight = builder.script(kPerChannel, {weight});
  const auto narrowest = outputsOf(builder.script(kNarrowestChannel, {weight}));
  const auto shifted = outputsOf(builder.script(kShift, {narrowest[1], narrowest[2]}));
  return builder.script(kWithChannel, {weight, narrowest[0], shifted[0], shifted[1]});
}

Value* withOneZeroPoint(Builder& builder, Value* weight) {
  const QParamValues qparams = qparamsOfTensor(builder, weight);
  const auto shifted =
      outputsOf(builder.script(kShift, {builder.call("aten::int_repr", {weight}), qparams.zeroPoint}));
  return builder.call("aten::_make_per_tensor_quantized_tensor", {shifted[0], qparams.scale, shifted[1]});
}

Reason whyOneDnnCannotRun(const Conv& conv) {
  if (!mayUseAmx(conv)) return std::nullopt;
  if (hasWideGroups(conv)) return "with AMX, oneDNN computes groups of more than 16 outputs wrongly";
  if (joinsTapsWrongly(conv)) return "with AMX, oneDNN misreads the weights of this window and channel count";
  if (overrunsBuffer(onOwnPlanes(conv))) return "with AMX, oneDNN computes this stride and dilation wrongly";
  return std::nullopt;
}

OneDnnDetours::OneDnnDetours(const Conv& conv, Value* input, const Options& options, StaticValues& statics)
    : packed_(conv), explicitPadding_(conv.dims) {
  if (!mayUseAmx(conv)) return;
  const auto qparams = knownQParams(input, statics);
  const bool hasZeroPoint = !qparams || qparams->zeroPoint != 0;
  // The onednn engine has no FBGEMM. There, whyOneDnnCannotRun has kept all but narrow groups in float.
  usesFbgemm_ =
      options.engine != at::QEngine::ONEDNN &&
      ((hasZeroPoint && conv.groups > 1) || joinsTapsWrongly(conv) || overrunsBuffer(onOwnPlanes(conv)) ||
       cannotRepack(conv) || (options.isLong && options.isNarrow));
  if (usesFbgemm_) return;
  packed_ = onOwnPlanes(conv);
  planeStep_ = conv.stride[0] / packed_.stride[0];
  for (int64_t axis = 0; axis < conv.dims; ++axis) {
    if (hasZeroPoint && (conv.dims == 1 ? options.isLong : miscountsPadding(conv, axis)))
      std::swap(explicitPadding_[axis], packed_.padding[axis]);
    const int64_t size = minSizeOf(packed_, axis, hasZeroPoint && !(options.followsTorch && isPlain(conv)));
    if (size > 1) minSizes_[axis] = size;
  }
}

Value* OneDnnDetours::weight(Builder& builder, Value* quantized) const {
  return usesFbgemm_ ? withZeroPoint(builder, quantized) : quantized;
}

Value* OneDnnDetours::prepare(Builder& builder, Value* input) const {
  if (planeStep_ > 1) input = builder.call("aten::slice", {input, -3, 0, IValue(), planeStep_});
  if (std::ranges::max(explicitPadding_) == 0) return input;
  std::vector<int64_t> amounts;  // last dimension first
  for (const int64_t amount : explicitPadding_ | std::views::reverse)
    amounts.insert(amounts.end(), 2, amount);
  if (packed_.dims > 1) return insertQuantizedPad(builder, input, amounts);
  // The kernel wants the channels last, and there is no such memory format in 1-D.
  amounts.insert(amounts.begin(), 2, 0);
  Value* padded = insertQuantizedPad(builder, builder.call("aten::transpose", {input, -2, -1}), amounts);
  return builder.call("aten::transpose", {padded, -2, -1});
}

Value* OneDnnDetours::isSmall(Builder& builder, Value* input) const {
  Value* any = nullptr;
  for (const auto& [axis, size] : minSizes_) {
    Value* actual = builder.call("aten::size", {input, axis - packed_.dims}, c10::IntType::get());
    Value* small = builder.call("aten::lt", {actual, size}, c10::BoolType::get());
    any = any ? builder.call("aten::__or__", {any, small}, c10::BoolType::get()) : small;
  }
  return any;
}

Value* OneDnnDetours::enlarge(Builder& builder, Value* input) const {
  std::vector<Value*> amounts(2 * packed_.dims, builder.constant(0));  // last dimension first
  for (const auto& [axis, size] : minSizes_)
    amounts[2 * (packed_.dims - axis) - 1] = builder.script(kMissing, {input, axis - packed_.dims, size});
  return insertQuantizedPad(builder, input, builder.list(c10::IntType::get(), amounts));
}

Value* OneDnnDetours::crop(Builder& builder, Value* result, Value* input) const {
  for (const int64_t axis : minSizes_ | std::views::keys) {
    const int64_t slack = 2 * packed_.padding[axis] - spanOf(packed_, axis);
    result = insertCrop(builder, result, input, axis - packed_.dims, slack, packed_.stride[axis]);
  }
  // A view could have odd strides in dimensions of size one, which the pools misread.
  return builder.call("aten::clone", {result, at::MemoryFormat::Contiguous});
}

}  // namespace jitquant
