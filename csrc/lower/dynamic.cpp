// The kernels that take float activations: linear layers, recurrent layers and cells.
#include "lower/kernels.h"
#include "ops/guards.h"
#include "ops/table.h"
#include "qdq/pairs.h"

namespace jitquant {
namespace {

Value* pack(Builder& builder, Value* weight, Value* bias) {
  const TypePtr type = packedType("quantized.LinearPackedParamsBase");
  if (Value* quantized = dequantizedFrom(weight))
    return builder.call("quantized::linear_prepack", {quantized, bias}, type);
  return builder.call("quantized::linear_prepack_fp16", {floatWeight(weight), bias}, type);
}

// `reduceRange` is null for float16.
Value* packRecurrent(Builder& builder, Node* node, Value* reduceRange, StaticValues& statics) {
  const TypePtr type = packedType("rnn.CellParamsBase");
  const std::vector<Use> weights = weightUses(node);
  const bool hasBiases = torch::jit::constant_as<bool>(argument(node, "has_biases")) == true;
  std::vector<Value*> cells;
  for (size_t first = 0; first < weights.size(); first += 2) {
    std::vector<Operand> inputs, biases;
    for (const Use& use : {weights[first], weights[first + 1]}) {
      Value* bias =
          biasOrZeros(builder, hasBiases ? use.user->input(use.offset + 2) : nullptr, valueOf(use), statics);
      inputs.emplace_back(pack(builder, valueOf(use), bias));
      biases.emplace_back(bias);
    }
    if (reduceRange) inputs.insert(inputs.end(), {biases[0], biases[1], reduceRange});
    cells.push_back(builder.call(
        c10::str("quantized::make_quantized_cell_params_", reduceRange ? "dynamic" : "fp16"), inputs, type));
  }
  return builder.list(type, cells);
}

}  // namespace

Lowered lowerDynamic(Builder& builder, Node* node, StaticValues& statics) {
  const Op& op = *opOf(node);
  Node* choice = dequantizedFrom(valueOf(weightUses(node)[0])) ? tripleChoice(node->input(0)) : nullptr;
  const Precision precision = choice ? Precision::Dynamic : Precision::Float16;
  std::vector<Operand> inputs(node->inputs().begin(), node->inputs().end());
  if (choice) inputs[0] = choice->input(0);

  if (op.family == Family::Linear) {
    const std::string kernel = choice ? "quantized::linear_dynamic" : "quantized::linear_dynamic_fp16";
    Value* packed = pack(builder, node->input(1), ownCopy(builder, node->input(2), statics));
    return {kernel, precision, {runLinear(builder, inputs[0].value, [&](Value* input) {
              return choice ? builder.call(kernel, {input, packed, choice->input(1)})
                            : builder.call(kernel, {input, packed});
            })}};
  }
  if (op.family == Family::Cell) {
    for (size_t weight : op.weights) {
      inputs[weight + 2] = biasOrZeros(builder, node->input(weight + 2), node->input(weight), statics);
      inputs[weight] = pack(builder, node->input(weight), inputs[weight + 2].value);
    }
  } else {
    inputs[op.weights[0]] = packRecurrent(builder, node, choice ? choice->input(1) : nullptr, statics);
    inputs[op.weights[0] + 1] = true;  // has_biases
    if (op.kernel == "aten::quantized_lstm")
      inputs.insert(inputs.end(), {choice ? at::kQInt8 : at::kHalf, true});
  }
  Node* kernel =
      builder.node(op.kernel, inputs, std::vector<TypePtr>(node->outputs().size(), c10::TensorType::get()));
  return {std::string(op.kernel), precision, kernel->outputs().vec()};
}

}  // namespace jitquant
