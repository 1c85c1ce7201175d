#include "backend/torch/checks.h"

#include <numeric>

#include "ops/guards.h"
#include "ops/traits.h"

namespace jitquant {
namespace {

// Each raises a RuntimeError that names the shapes, as float does; a `raise` would give a torch.jit.Error.
// The blanks come from the input, so that no executor makes them beforehand.
constexpr const char* kBlankProduct = R"(
def f(x: Tensor, width: int) -> Tensor:
    blank = torch.empty(x.size(), dtype=6)
    return torch.inner(blank, blank.new_zeros([width]))
)";
constexpr const char* kBlankOfRank = R"(
def f(x: Tensor, dims: List[int]) -> Tensor:
    return torch.empty(x.size(), dtype=6).permute(dims)
)";
constexpr const char* kBlankState = R"(
def f(x: Tensor, state: Tensor, width: int) -> Tensor:
    return torch.stack([state, x.new_zeros([x.size(0), width])])
)";
constexpr const char* kBlankConv = R"(
def f(x: Tensor, weight: List[int], stride: List[int], padding: List[int], dilation: List[int],
      transposed: bool, output_padding: List[int], groups: int) -> Tensor:
    blank = torch.empty(x.size(), dtype=6)
    return torch.convolution(blank, blank.new_zeros(weight), None, stride, padding, dilation, transposed,
                             output_padding, groups)
)";
constexpr const char* kBlankBag = R"(
def f(indices: Tensor, offsets: Tensor) -> Tensor:
    return torch.embedding_bag(torch.zeros([1, 1], dtype=6), torch.zeros_like(indices), offsets)[0]
)";

constexpr const char* kStateFits = R"(
def f(x: Tensor, state: Tensor, width: int) -> bool:
    return state.size() == [x.size(0), width]
)";
constexpr const char* kOffsetsFit = R"(
def f(indices: Tensor, offsets: Tensor) -> bool:
    starts: List[int] = offsets.to(4).tolist()
    return len(starts) == 0 or (starts[0] == 0) & (starts[-1] <= indices.numel())
)";

// The message reads the result of `failing`, which is dead code otherwise.
void require(Builder& builder, Value* holds, const char* failing, const std::vector<Operand>& arguments) {
  builder.when(builder.call("aten::__not__", {holds}, c10::BoolType::get()), [&](Builder& arm) {
    Value* sizes = arm.call("aten::size", {arm.script(failing, arguments)}, c10::ListType::ofInts());
    const std::string text = "the int8 kernel cannot take this input: {}";
    Value* message = arm.call("aten::format", {text, sizes}, c10::StringType::get());
    arm.node("prim::RaiseException", {message, std::string("builtins.RuntimeError")}, {});
  });
}

Value* compareSize(Builder& builder, Value* tensor, int64_t dim, const char* comparison, int64_t size) {
  return builder.call(comparison, {builder.call("aten::size", {tensor, dim}, c10::IntType::get()), size},
                      c10::BoolType::get());
}

std::optional<int64_t> knownWidth(Value* tensor, StaticValues& statics) {
  Node* node = tensor->node();
  if (is(node, "aten::linear")) {
    const auto weight = statics.tensor(floatWeight(node->input(1)));
    return weight && weight->dim() == 2 ? std::optional(weight->size(0)) : std::nullopt;
  }
  if (is(node, "aten::layer_norm")) {
    const auto sizes = statics.ints(node->input(1));
    return sizes && !sizes->empty() ? std::optional(sizes->back()) : std::nullopt;
  }
  const bool keepsShape = hasTrait(node, Trait::KeepsRank) || hasTrait(node, Trait::Activation);
  return keepsShape ? knownWidth(node->input(0), statics) : std::nullopt;
}

int64_t leastInputSize(const Conv& conv, int64_t d) {
  const int64_t reach = conv.dilation[d] * (conv.window[d] - 1);
  if (!conv.transposed) return std::max<int64_t>(reach - 2 * conv.padding[d], 0) + 1;
  const int64_t cut = std::max<int64_t>(2 * conv.padding[d] - reach - conv.outputPadding[d], 0);
  return (cut + conv.stride[d] - 1) / conv.stride[d] + 1;
}

}  // namespace

void requireWidth(Builder& builder, Value* tensor, int64_t width, StaticValues& statics) {
  if (knownWidth(tensor, statics) != width)
    require(builder, compareSize(builder, tensor, -1, "aten::eq", width), kBlankProduct, {tensor, width});
}

void requireRank(Builder& builder, Value* tensor, int64_t rank) {
  std::vector<int64_t> dims(rank);
  std::iota(dims.begin(), dims.end(), 0);
  require(builder, builder.script("def f(x: Tensor, rank: int):\n    return x.dim() == rank", {tensor, rank}),
          kBlankOfRank, {tensor, dims});
}

void requireStateOfCell(Builder& builder, Value* input, Value* state, int64_t width) {
  require(builder, builder.script(kStateFits, {input, state, width}), kBlankState, {input, state, width});
}

void requireFit(Builder& builder, Value* batch, const Conv& conv) {
  Value* fits = compareSize(builder, batch, 1, "aten::eq", conv.inputChannels);
  for (int64_t d = 0; d < conv.dims; ++d) {
    Value* isLarge = compareSize(builder, batch, d + 2, "aten::ge", leastInputSize(conv, d));
    fits = builder.call("aten::__and__", {fits, isLarge}, c10::BoolType::get());
  }
  std::vector<int64_t> weight{conv.outputChannels, conv.inputChannels};
  if (conv.transposed) std::swap(weight[0], weight[1]);
  weight[1] /= conv.groups;
  weight.insert(weight.end(), conv.window.begin(), conv.window.end());
  require(builder, fits, kBlankConv,
          {batch, weight, conv.stride, conv.padding, conv.dilation, conv.transposed, conv.outputPadding,
           conv.groups});
}

void requireOffsets(Builder& builder, Value* indices, Value* offsets) {
  require(builder, builder.script(kOffsetsFit, {indices, offsets}), kBlankBag, {indices, offsets});
}

}  // namespace jitquant
