#include "backend/torch/kernels.h"

#include <torch/custom_class.h>

#include "backend/torch/bags.h"
#include "backend/torch/checks.h"
#include "backend/torch/fallback.h"
#include "backend/torch/kernel_table.h"
#include "backend/torch/transposed.h"
#include "ir/marks.h"
#include "ops/bias.h"
#include "ops/traits.h"
#include "quant/pairs.h"

namespace jitquant {
namespace {

// The kernels make their output like their first operand, so that one must have the output's shape.
constexpr const char* kLargerFirst = R"(
def f(a: Tensor, b: Tensor) -> Tuple[Tensor, Tensor]:
    first, second = a, b
    if a.size() != b.size():
        whole = torch.broadcast_tensors([a, b])
        if a.numel() < b.numel():
            first, second = whole[1], a
        else:
            first = whole[0]
    return first, second
)";

// Whether the nearby ops that made a tensor show that it has two dimensions or more.
bool isSurelyBatched(Value* tensor) {
  constexpr size_t kMostVisited = 32;
  std::vector<Node*> makers{tensor->node()};
  for (size_t i = 0; i < std::min(makers.size(), kMostVisited); ++i) {
    Node* node = makers[i];
    if (isAnyOf(node, {"aten::view", "aten::reshape"})) {
      Node* sizes = node->input(1)->node();
      if (sizes->kind() == prim::ListConstruct && sizes->inputs().size() >= 2) return true;
    } else if (isAnyOf(node, {"aten::add", "aten::mul"}) && isTensor(node->input(1))) {
      makers.insert(makers.end(), {node->input(0)->node(), node->input(1)->node()});
    } else if (is(node, "aten::addcmul")) {
      makers.push_back(node->input(1)->node());
    } else if (hasTrait(node, Trait::KeepsRank) ||
               (is(node, "aten::linear") && dequantizedFrom(node->input(1)))) {
      makers.push_back(node->input(0)->node());  // a linear layer in float may have a vector for a weight
    }
  }
  return false;
}

}  // namespace

std::string Packings::variantFor(const PlacedOp& op, Value* outputScale, StaticValues& statics) {
  const auto weight = statics.identity(op.weights[0].quantized);
  const size_t output = statics.identity(outputScale).value_or(0);
  const auto input = knownQParams(op.inputs[0], statics);
  const bool fits =
      weight && input &&
      outputs_.try_emplace({*weight, static_cast<float>(input->scale)}, output).first->second == output;
  return fits ? "static" : std::to_string(output);
}

TypePtr packedType(const std::string& name) {
  return torch::getCustomClass("__torch__.torch.classes." + name);
}

Value* runLinear(Builder& builder, const PlacedOp& op, const LoweringContext& context,
                 const std::function<Value*(Value*)>& kernel) {
  Value* input = op.inputs[0];
  requireWidth(builder, input, context.statics.tensor(op.weights[0].original)->size(1), context.statics);
  const auto run = [&](Value* rows) { return context.checks.keepLeadingDims(builder, kernel(rows), rows); };
  return isSurelyBatched(input) ? run(input) : context.checks.around(builder, input, 2, run);
}

Lowered lowerTable(Builder& builder, const PlacedOp& op, StaticValues& statics) {
  Node* node = op.node;
  const RoundedWeight& table = op.weights[0];
  const int bits = op.format.weights == WeightFormat::Table4 ? 4 : 8;
  const bool isBag = hasFamily(node, Family::Bag), rowwise = table.usesRowExtremes && (isBag || bits == 4);
  Value* packed = rowwise ? insertRowwisePack(builder, table.original, bits)
                          : builder.call("quantized::embedding_bag_prepack", {table.quantized},
                                         packedType("quantized.EmbeddingPackedParamsBase"));
  markPacking(packed);
  if (isBag) {
    requireOffsets(builder, node->input(1), node->input(2));
    const BagCall call{node->input(1), node->input(2), node->input(6), node->input(7),
                       statics.number(node->input(4)) == 1};
    return {bagKernel(bits, rowwise), {insertBag(builder, bagKernel(bits, rowwise), packed, call)}};
  }
  const std::string kernel = rowwise ? bagKernel(bits, true) : "quantized::embedding_byte";
  const int64_t width = statics.tensor(table.original)->size(1);
  Value* flat = builder.script("def f(indices: Tensor):\n    return indices.reshape([-1]).contiguous()",
                               {node->input(1)});
  Value* found = nullptr;
  if (rowwise) {  // each index is a bag of its own
    Value* offsets = builder.script(
        "def f(flat: Tensor):\n    return torch.arange(flat.numel(), dtype=flat.dtype)", {flat});
    found = insertBag(builder, kernel, packed,
                      {flat, offsets, builder.constant(IValue()), builder.constant(false), false});
  } else {
    found = builder.call(kernel, {packed, flat, false});
  }
  Value* rows = builder.script(
      "def f(rows: Tensor, indices: Tensor, width: int):\n    return rows.view(indices.size() + [width])",
      {found, node->input(1), width});
  return {kernel, {rows}};
}

Lowered lowerWeighted(Builder& builder, const PlacedOp& op, const StaticCall& call,
                      const LoweringContext& context) {
  Node* node = op.node;
  StaticValues& statics = context.statics;
  std::vector<Operand> packing{op.weights[0].quantized, node->input(2)};
  std::string name = "quantized::linear", type = "quantized.LinearPackedParamsBase";
  bool fusesRelu = true;
  const auto conv = convOf(node, statics);
  if (conv) {
    if (conv->transposed) {
      const auto [weight, bias] =
          safeTransposedOperands(builder, op.weights[0], node->input(2), *conv, statics);
      packing = {weight, bias};
    }
    name = c10::str("quantized::conv", conv->transposed ? "_transpose" : "", conv->dims, "d");
    type = conv->dims == 3 ? "quantized.Conv3dPackedParamsBase" : "quantized.Conv2dPackedParamsBase";
    packing.insert(packing.end(), {conv->stride, conv->padding});
    if (conv->transposed) packing.emplace_back(conv->outputPadding);
    packing.insert(packing.end(), {conv->dilation, conv->groups});
    fusesRelu = !conv->transposed;
  }
  packing[1] = ownCopy(builder, packing[1].value, statics);
  Value* packed = builder.call(name + "_prepack", packing, packedType(type));
  markPacking(packed, context.packings.variantFor(op, call.scale, statics));
  const std::string kernel = name + (call.relu && fusesRelu ? "_relu" : "");
  const auto run = [&](Value* input) {
    if (conv) requireFit(builder, input, *conv);
    return builder.call(kernel, {input, packed, call.scale, call.zeroPoint});
  };
  Value* result = !conv           ? runLinear(builder, op, context, run)
                  : conv->batched ? run(op.inputs[0])
                                  : context.checks.around(builder, op.inputs[0], conv->dims + 2, run);
  if (conv && reachesDirectKernel(*conv))
    result = builder.call("aten::narrow", {result, -3, 0, conv->outputChannels});
  return {kernel, {call.relu && !fusesRelu ? builder.call("aten::relu", {result}) : result}};
}

Lowered lowerObserved(Builder& builder, const PlacedOp& op, const StaticCall& call, StaticValues& statics) {
  const Kernel& row = kernelOf(*opOf(op.node));
  const std::string kernel = c10::str(row.name, call.relu ? "_relu" : "");
  std::vector<Value*> operands = op.node->inputs().vec();
  if (hasFamily(op.node, Family::Concat)) {
    operands[0] = builder.list(c10::TensorType::get(), op.inputs);
  } else {
    std::ranges::copy(op.inputs, operands.begin());
  }
  if (opOf(op.node)->inputs.size() == 2) {
    Node* ordered = builder.script(kLargerFirst, {operands[0], operands[1]})->node();
    std::ranges::copy(ordered->inputs(), operands.begin());
  }
  const auto run = [&](Builder& here) {
    std::vector<Operand> inputs;
    for (int position : row.arguments) {
      Value* input = position == kOutputScale       ? call.scale
                     : position == kOutputZeroPoint ? call.zeroPoint
                                                    : operands[position];
      inputs.emplace_back(position == 0 && row.denseInput ? here.contiguous(input) : input);
    }
    return here.call(kernel, inputs);
  };
  return {kernel, {withFloatFallback(builder, op, op.inputs, statics, run)}};
}

}  // namespace jitquant
