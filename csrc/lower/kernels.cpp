#include "lower/kernels.h"

#include <torch/custom_class.h>

#include "lower/bags.h"
#include "lower/batch.h"
#include "lower/transposed.h"
#include "ops/guards.h"
#include "ops/table.h"
#include "qdq/weights.h"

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
Value* safeWhen(Builder& builder, const Op& op, const StaticCall& call, StaticValues& statics) {
  if (op.kernel == "quantized::hardswish") {  // qnnpack crashes on an empty tensor
    return builder.script("def f(x: Tensor):\n    return x.numel() > 0", {call.inputs[0]});
  }
  if (op.kernel != "quantized::add") return nullptr;
  Value* fits = builder.script(kScalesFit, {scaleOf(builder, call.inputs[0], statics),
                                            scaleOf(builder, call.inputs[1], statics), call.scale});
  return statics.number(fits) == 1 ? nullptr : fits;
}

Value* runInFloat(Builder& builder, Node* node, const StaticCall& call) {
  std::vector<Operand> inputs;
  for (size_t i = 0; i < node->inputs().size(); ++i)
    inputs.emplace_back(call.inputs[i] ? insertDequantize(builder, call.inputs[i]) : node->input(i));
  Value* result = builder.call(node->kind().toQualString(), inputs);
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
    } else if (isAnyOf(node, {"aten::linear", "aten::layer_norm", "aten::gelu", "aten::relu", "aten::dropout",
                              "aten::contiguous", "aten::dequantize", "aten::quantize_per_tensor"})) {
      // A linear layer whose weight is a vector drops a dimension.
      if (!is(node, "aten::linear") || dequantizedFrom(node->input(1)))
        makers.push_back(node->input(0)->node());
    }
  }
  return false;
}

}  // namespace

TypePtr packedType(const std::string& name) {
  return torch::getCustomClass("__torch__.torch.classes." + name);
}

Value* runLinear(Builder& builder, Value* input, const std::function<Value*(Value*)>& kernel) {
  Value* result = isSurelyBatched(input) ? kernel(input) : withBatchDimension(builder, input, 2, kernel);
  if (!engineIs(at::QEngine::ONEDNN)) return result;
  // It merges the leading dimensions of an empty input.
  return builder.script("def f(y: Tensor, x: Tensor):\n    return y.view(x.size()[:-1] + [y.size(-1)])",
                        {result, input});
}

Value* ownCopy(Builder& builder, Value* bias, StaticValues& statics) {
  if (const auto known = statics.get(bias); known && known->isNone()) return bias;
  return builder.script("def f(bias: Tensor):\n    return bias.detach().clone()", {builder.unwrap(bias)});
}

Value* biasOrZeros(Builder& builder, Value* bias, Value* weight, StaticValues& statics) {
  if (bias && !statics.get(bias)->isNone()) return ownCopy(builder, bias, statics);
  return builder.script("def f(weight: Tensor):\n    return weight.new_zeros([weight.size(0)])",
                        {floatWeight(weight)});
}

Lowered lowerTable(Builder& builder, Node* node, StaticValues& statics) {
  Node* quantize = pairQuantize(node->input(0));
  const int bits = statics.number(quantize->inputs().back()) == static_cast<int>(at::kQUInt4x2) ? 4 : 8;
  const Precision precision = bits == 4 ? Precision::Table4 : Precision::Table8;
  const bool isBag = opOf(node)->family == Family::Bag,
             rowwise = usesRowExtremes(quantize) && (isBag || bits == 4);
  Value* packed = rowwise ? insertRowwisePack(builder, quantize->input(0), bits)
                          : builder.call("quantized::embedding_bag_prepack", {quantize->output()},
                                         packedType("quantized.EmbeddingPackedParamsBase"));
  if (isBag) {
    const BagCall call{node->input(1), node->input(2), node->input(6), node->input(7),
                       statics.number(node->input(4)) == 1};
    return {
        bagKernel(bits, rowwise), precision, {insertBag(builder, bagKernel(bits, rowwise), packed, call)}};
  }
  const std::string kernel = rowwise ? bagKernel(bits, true) : "quantized::embedding_byte";
  const int64_t width = statics.tensor(quantize->input(0))->size(1);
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
  return {kernel, precision, {rows}};
}

Lowered lowerWeighted(Builder& builder, Node* node, const StaticCall& call, StaticValues& statics) {
  std::vector<Operand> packing{dequantizedFrom(node->input(1)), node->input(2)};
  std::string name = "quantized::linear", type = "quantized.LinearPackedParamsBase";
  bool fusesRelu = true;
  const auto conv = convOf(node, statics);
  if (conv) {
    if (conv->transposed) {
      const auto [weight, bias] = safeTransposedOperands(builder, node, *conv, statics);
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
  packed->node()->s_(attr::name, call.packing);
  const std::string kernel = name + (call.relu && fusesRelu ? "_relu" : "");
  const auto run = [&](Value* input) {
    return builder.call(kernel, {input, packed, call.scale, call.zeroPoint});
  };
  Value* result = !conv           ? runLinear(builder, call.inputs[0], run)
                  : conv->batched ? run(call.inputs[0])
                                  : withBatchDimension(builder, call.inputs[0], conv->dims + 2, run);
  if (conv && reachesDirectKernel(*conv))
    result = builder.call("aten::narrow", {result, -3, 0, conv->outputChannels});
  return {
      kernel, Precision::Static, {call.relu && !fusesRelu ? builder.call("aten::relu", {result}) : result}};
}

Lowered lowerObserved(Builder& builder, Node* node, const StaticCall& call, StaticValues& statics) {
  const Op& op = *opOf(node);
  const std::string kernel = c10::str(op.kernel, call.relu ? "_relu" : "");
  const auto run = [&](Builder& here) {
    std::vector<Operand> inputs;
    for (int position : op.kernelArguments) {
      Value* input = position == kOutputScale       ? call.scale
                     : position == kOutputZeroPoint ? call.zeroPoint
                                                    : call.inputs[position];
      if (position == 0 && op.denseInput) input = here.contiguous(input);
      inputs.emplace_back(input ? input : node->input(position));
    }
    return here.call(kernel, inputs);
  };
  Value* safe = safeWhen(builder, op, call, statics);
  return {kernel,
          Precision::Static,
          {safe ? builder.select(safe, run, [&](Builder& arm) { return runInFloat(arm, node, call); })
                : run(builder)}};
}

}  // namespace jitquant
