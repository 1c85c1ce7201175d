#include "lower/kernels.h"

#include <torch/custom_class.h>

#include "lower/bags.h"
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
  Value* fits = builder.script(kScalesFit, {scaleOf(builder, call.inputs[0], statics), scaleOf(builder, call.inputs[1], statics), call.scale});
  return statics.number(fits) == 1 ? nullptr : fits;
}

Value* runInFloat(Builder& builder, Node* node, const StaticCall& call) {
  std::vector<Operand> inputs;
  for (size_t i = 0; i < node->inputs().size(); ++i) inputs.emplace_back(call.inputs[i] ? insertDequantize(builder, call.inputs[i]) : node->input(i));
  Value* result = builder.call(node->kind().toQualString(), inputs);
  if (call.relu) result = builder.call("aten::relu", {result});
  return insertQuantize(builder, result, {call.scale, call.zeroPoint, nullptr, builder.constant(at::kQUInt8)});
}

}  // namespace

TypePtr packedType(const std::string& name) {
  return torch::getCustomClass("__torch__.torch.classes." + name);
}

Value* withBatchDimension(Builder& builder, Value* input, int64_t rank, const std::function<Value*(Value*)>& kernel) {
  Value* unbatched = builder.call("aten::lt", {builder.call("aten::dim", {input}, c10::IntType::get()), rank}, c10::BoolType::get());
  const auto apply = [&](const char* op, Value* value) {
    return builder.select(unbatched, [&](Builder& arm) { return arm.call(op, {value, 0}); }, [&](Builder&) { return value; })
        ->setType(c10::TensorType::get());
  };
  return apply("aten::squeeze", kernel(apply("aten::unsqueeze", input)));
}

Lowered lowerTable(Builder& builder, Node* node, StaticValues& statics) {
  Node* quantize = pairQuantize(node->input(0));
  const int bits = statics.number(quantize->inputs().back()) == static_cast<int>(at::kQUInt4x2) ? 4 : 8;
  const Precision precision = bits == 4 ? Precision::Table4 : Precision::Table8;
  const bool isBag = opOf(node)->family == Family::Bag, rowwise = isBag && usesRowExtremes(quantize);
  Value* packed = rowwise ? insertRowwisePack(builder, quantize->input(0), bits)
                          : builder.call("quantized::embedding_bag_prepack", {quantize->output()}, packedType("quantized.EmbeddingPackedParamsBase"));
  if (isBag) {
    const BagCall call{node->input(1), node->input(2), node->input(6), node->input(7), statics.number(node->input(4)) == 1};
    return {bagKernel(bits, rowwise), precision, {insertBag(builder, bagKernel(bits, rowwise), packed, call)}};
  }
  const std::string kernel = bits == 4 ? "quantized::embedding_4bit" : "quantized::embedding_byte";
  const int64_t width = statics.tensor(quantize->input(0))->size(1);
  Value* flat = builder.script("def f(indices: Tensor):\n    return indices.reshape([-1]).contiguous()", {node->input(1)});
  Value* rows = builder.script("def f(rows: Tensor, indices: Tensor, width: int):\n    return rows.view(indices.size() + [width])",
                               {builder.call(kernel, {packed, flat, false}), node->input(1), width});
  return {kernel, precision, {rows}};
}

Lowered lowerWeighted(Builder& builder, Node* node, const StaticCall& call, StaticValues& statics) {
  std::vector<Operand> packing{dequantizedFrom(node->input(1)), node->input(2)};
  std::string name = "quantized::linear", type = "quantized.LinearPackedParamsBase";
  int64_t rank = opOf(node)->batchRank;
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
    rank = conv->batched ? 0 : conv->dims + 2;
    fusesRelu = !conv->transposed;
  }
  Value* packed = builder.call(name + "_prepack", packing, packedType(type));
  const std::string kernel = name + (call.relu && fusesRelu ? "_relu" : "");
  const auto run = [&](Value* input) { return builder.call(kernel, {input, packed, call.scale, call.zeroPoint}); };
  Value* result = rank > 0 ? withBatchDimension(builder, call.inputs[0], rank, run) : run(call.inputs[0]);
  if (conv && reachesDirectKernel(*conv)) result = builder.call("aten::narrow", {result, -3, 0, conv->outputChannels});
  return {kernel, Precision::Static, {call.relu && !fusesRelu ? builder.call("aten::relu", {result}) : result}};
}

Lowered lowerObserved(Builder& builder, Node* node, const StaticCall& call, StaticValues& statics) {
  const Op& op = *opOf(node);
  const std::string kernel = c10::str(op.kernel, call.relu ? "_relu" : "");
  const auto run = [&](Builder& here) {
    std::vector<Operand> inputs;
    for (int position : op.kernelArguments) {
      Value* input = position == kOutputScale ? call.scale : position == kOutputZeroPoint ? call.zeroPoint : call.inputs[position];
      if (position == 0 && op.denseInput) input = here.call("aten::contiguous", {input, c10::MemoryFormat::Contiguous});
      inputs.emplace_back(input ? input : node->input(position));
    }
    return here.call(kernel, inputs);
  };
  Value* safe = safeWhen(builder, op, call, statics);
  return {kernel, Precision::Static, {safe ? builder.select(safe, run, [&](Builder& arm) { return runInFloat(arm, node, call); }) : run(builder)}};
}

}  // namespace jitquant
