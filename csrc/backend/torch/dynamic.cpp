// The kernels that take float activations: linear layers, recurrent layers and cells.
#include "backend/torch/checks.h"
#include "backend/torch/kernel_table.h"
#include "backend/torch/kernels.h"
#include "ir/marks.h"
#include "ops/bias.h"

namespace jitquant {
namespace {

Value* packLinear(Builder& builder, const RoundedWeight& weight, Value* bias) {
  const TypePtr type = packedType("quantized.LinearPackedParamsBase");
  return markPacking(weight.quantized
                         ? builder.call("quantized::linear_prepack", {weight.quantized, bias}, type)
                         : builder.call("quantized::linear_prepack_fp16", {weight.original, bias}, type));
}

Value* packRecurrent(Builder& builder, const PlacedOp& op, StaticValues& statics) {
  const TypePtr type = packedType("rnn.CellParamsBase");
  const std::vector<Use> uses = weightUses(op.node);
  const bool hasBiases = torch::jit::constant_as<bool>(argument(op.node, "has_biases")) == true;
  std::vector<Value*> cells;
  for (size_t first = 0; first < uses.size(); first += 2) {
    std::vector<Operand> inputs, biases;
    for (const size_t i : {first, first + 1}) {
      Value* bias = biasOrZeros(builder, hasBiases ? uses[i].user->input(uses[i].offset + 2) : nullptr,
                                op.weights[i].original, statics);
      inputs.emplace_back(packLinear(builder, op.weights[i], bias));
      biases.emplace_back(bias);
    }
    if (op.reducesRange) inputs.insert(inputs.end(), {biases[0], biases[1], op.reducesRange});
    cells.push_back(markPacking(
        builder.call(c10::str("quantized::make_quantized_cell_params_", op.reducesRange ? "dynamic" : "fp16"),
                     inputs, type)));
  }
  return builder.list(type, cells);
}

void checkRecurrentInputs(Builder& builder, const PlacedOp& op, StaticValues& statics) {
  const auto widthOf = [&](size_t weight) { return statics.tensor(op.weights[weight].original)->size(1); };
  const bool isCell = hasFamily(op.node, Family::Cell);
  requireRank(builder, op.inputs[0], isCell || argument(op.node, "batch_sizes") ? 2 : 3);
  requireWidth(builder, op.inputs[0], widthOf(0), statics);
  Value* state = argument(op.node, "hx");
  if (!isTensor(state)) state = builder.call("aten::__getitem__", {state, 0});
  if (isCell) return requireStateOfCell(builder, op.inputs[0], state, widthOf(1));
  requireRank(builder, state, 3);
  requireWidth(builder, state, widthOf(1), statics);
}

}  // namespace

Lowered lowerDynamic(Builder& builder, const PlacedOp& op, const LoweringContext& context) {
  Node* node = op.node;
  const Op& row = *opOf(node);
  const bool isInt8 = op.format.weights == WeightFormat::Int8;
  if (row.family == Family::Linear) {
    const std::string kernel = isInt8 ? "quantized::linear_dynamic" : "quantized::linear_dynamic_fp16";
    Value* packed = packLinear(builder, op.weights[0], ownCopy(builder, node->input(2), context.statics));
    return {kernel, {runLinear(builder, op, context, [&](Value* input) {
              return isInt8 ? builder.call(kernel, {input, packed, op.reducesRange})
                            : builder.call(kernel, {input, packed});
            })}};
  }

  const std::string kernel(kernelOf(row).name);
  std::vector<Operand> inputs(node->inputs().begin(), node->inputs().end());
  inputs[0] = op.inputs[0];
  checkRecurrentInputs(builder, op, context.statics);
  if (row.family == Family::Cell) {
    for (size_t i = 0; i < op.weights.size(); ++i) {
      const size_t weight = row.weights[i];
      inputs[weight + 2] =
          biasOrZeros(builder, node->input(weight + 2), op.weights[i].original, context.statics);
      inputs[weight] = packLinear(builder, op.weights[i], inputs[weight + 2].value);
    }
  } else {
    inputs[row.weights[0]] = packRecurrent(builder, op, context.statics);
    inputs[row.weights[0] + 1] = true;  // has_biases
    if (kernel == "aten::quantized_lstm")
      inputs.insert(inputs.end(), {isInt8 ? at::kQInt8 : at::kHalf, true});
  }
  return {kernel,
          builder.node(kernel, inputs, std::vector<TypePtr>(node->outputs().size(), c10::TensorType::get()))
              ->outputs()
              .vec()};
}

}  // namespace jitquant
