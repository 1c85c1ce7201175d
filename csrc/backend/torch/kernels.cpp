#include "backend/torch/kernels.h"

#include <torch/custom_class.h>

#include "backend/torch/bags.h"
#include "backend/torch/kernel_table.h"
#include "backend/torch/transposed.h"
#include "ir/marks.h"
#include "ops/bias.h"
#include "ops/traits.h"
#include "quant/pairs.h"

namespace jitquant {
namespace {

// qnnpack's add asserts that each input scale is within 2^-14 and 2^8 of the output scale.
constexpr const char* kScalesFit = R"(
def f(a: float, b: float, out: float) -> bool:
    return (max(a, b) < 255.0 * out) & (min(a, b) * 16000.0 > out)
)";

Value* scaleOf(Builder& builder, Value* quantized, StaticValues& statics) {
  Node* origin = gridOrigin(quantized);
  const bool isStatic = origin && statics.isStatic(origin->input(1));
  return isStatic ? builder.reuse(origin->input(1)) : qparamsOfTensor(builder, quantized).scale;
}

// Empty if the kernel is always safe.
Value* safeWhen(Builder& builder, const PlacedOp& op, const StaticCall& call, StaticValues& statics) {
  const std::string_view kernel = kernelOf(*opOf(op.node)).name;
  if (kernel == "quantized::hardswish") {  // qnnpack crashes on an empty tensor
    return builder.script("def f(x: Tensor):\n    return x.numel() > 0", {op.inputs[0]});
  }
  if (kernel != "quantized::add") return nullptr;
  Value* fits = builder.script(kScalesFit, {scaleOf(builder, op.inputs[0], statics),
                                            scaleOf(builder, op.inputs[1], statics), call.scale});
  return statics.number(fits) == 1 ? nullptr : fits;
}

Value* runInFloat(Builder& builder, const PlacedOp& op, const StaticCall& call) {
  std::vector<Operand> inputs(op.node->inputs().begin(), op.node->inputs().end());
  for (size_t i = 0; i < op.inputs.size(); ++i) inputs[i] = insertDequantize(builder, op.inputs[i]);
  Value* result = builder.call(op.node->kind().toQualString(), inputs);
  if (call.relu) result = builder.call("aten::relu", {result});
  return insertQuantize(builder, result,
                        {call.scale, call.zeroPoint, nullptr, builder.constant(at::kQUInt8)});
}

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
  const auto input = knownGrid(op.inputs[0], statics);
  const bool fits =
      weight && input &&
      outputs_.try_emplace({*weight, static_cast<float>(input->scale)}, output).first->second == output;
  return fits ? "static" : std::to_string(output);
}

TypePtr packedType(const std::string& name) {
  return torch::getCustomClass("__torch__.torch.classes." + name);
}

Value* runLinear(Builder& builder, Value* input, const LoweringContext& context,
                 const std::function<Value*(Value*)>& kernel) {
  Value* result = isSurelyBatched(input) ? kernel(input) : context.checks.around(builder, input, 2, kernel);
  if (context.engine != at::QEngine::ONEDNN) return result;
  // It merges the leading dimensions of an empty input.
  return builder.script("def f(y: Tensor, x: Tensor):\n    return y.view(x.size()[:-1] + [y.size(-1)])",
                        {result, input});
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
    return builder.call(kernel, {input, packed, call.scale, call.zeroPoint});
  };
  Value* result = !conv           ? runLinear(builder, op.inputs[0], context, run)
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
  Value* safe = safeWhen(builder, op, call, statics);
  return {kernel,
          {safe ? builder.select(safe, run, [&](Builder& arm) { return runInFloat(arm, op, call); })
                : run(builder)}};
}

}  // namespace jitquant
