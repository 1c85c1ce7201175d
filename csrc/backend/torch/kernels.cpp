#include "backend/torch/kernels.h"

#include <torch/custom_class.h>

#include "backend/torch/bags.h"
#include "backend/torch/checks.h"
#include "backend/torch/fallback.h"
#include "backend/torch/kernel_table.h"
#include "backend/torch/onednn.h"
#include "backend/torch/speed.h"
#include "backend/torch/transposed.h"
#include "ir/marks.h"
#include "ops/bias.h"
#include "ops/traits.h"
#include "quant/pairs.h"

namespace jitquant {
namespace {

// From this many outputs up, copying a 1-D input to pad it costs less than oneDNN's own padding with AMX
// (measured on Emerald Rapids, 32 to 512 channels).
constexpr int64_t kMinLongOutputs = 256;

// A lookup's kernel and its reshapes take 13 us to start, which is longer than a small lookup takes in float.
// Up to this many values, it is quicker to gather the packed rows and unpack them.
constexpr int64_t kMaxUnpackedValues = 1 << 16;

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
  constexpr size_t kMaxVisited = 32;
  std::vector<Node*> makers{tensor->node()};
  for (size_t i = 0; i < std::min(makers.size(), kMaxVisited); ++i) {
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

// `operands` start with the weight and the bias.
Value* prepack(Builder& builder, const PlacedOp& op, const std::string& kernel, const std::string& type,
               std::vector<Operand> operands, const StaticCall& call, const LoweringContext& context) {
  operands[1] = ownCopy(builder, operands[1].value, context.statics);
  Value* packed = builder.call(kernel + "_prepack", operands, packedType(type));
  return markPacking(packed, context.packings.variantFor(op, call.scale, context.statics));
}

Lowered lowerLinear(Builder& builder, const PlacedOp& op, const StaticCall& call,
                    const LoweringContext& context) {
  Value* packed = prepack(builder, op, "quantized::linear", "quantized.LinearPackedParamsBase",
                          {op.weights[0].quantized, op.node->input(2)}, call, context);
  const std::string kernel = call.relu ? "quantized::linear_relu" : "quantized::linear";
  const auto run = [&](Value* input) {
    return builder.call(kernel, {input, packed, call.scale, call.zeroPoint});
  };
  return {kernel, {runLinear(builder, op, context, run)}};
}

Lowered lowerConv(Builder& builder, const PlacedOp& op, const Conv& conv, const StaticCall& call,
                  const LoweringContext& context) {
  const std::optional<int64_t> length = op.layer->outputLength;
  const OneDnnDetours detours(conv, op.inputs[0],
                              {.engine = context.engine,
                               .isLong = length.value_or(kMinLongOutputs) >= kMinLongOutputs,
                               .isNarrow = length && isNarrowLine(conv, *length)},
                              context.statics);
  const auto [weight, bias] =
      conv.transposed
          ? safeTransposedOperands(builder, op.weights[0], op.node->input(2), conv, context.statics)
          : std::pair(detours.weight(builder, op.weights[0].quantized), op.node->input(2));
  std::vector<Operand> operands{weight, bias, detours.packed().stride, detours.packed().padding};
  if (conv.transposed) operands.emplace_back(conv.outputPadding);
  operands.insert(operands.end(), {conv.dilation, conv.groups});
  const std::string name = c10::str("quantized::conv", conv.transposed ? "_transpose" : "", conv.dims, "d");
  Value* packed =
      prepack(builder, op, name,
              conv.dims == 3 ? "quantized.Conv3dPackedParamsBase" : "quantized.Conv2dPackedParamsBase",
              operands, call, context);

  const bool fusesRelu = call.relu && !conv.transposed;
  const std::string kernel = name + (fusesRelu ? "_relu" : "");
  const auto callKernel = [&](Value* input) {
    return builder.call(kernel, {input, packed, call.scale, call.zeroPoint});
  };
  const auto run = [&](Value* batch) {
    requireFit(builder, batch, conv);
    Value* input = detours.prepare(builder, batch);
    Value* isSmall = detours.isSmall(builder, input);
    if (!isSmall) return callKernel(input);
    return context.checks.aroundIfSmall(
        builder, input, isSmall, [&](Builder& arm, Value* small) { return detours.enlarge(arm, small); },
        callKernel, [&](Builder& arm, Value* result) { return detours.crop(arm, result, input); });
  };
  Value* result =
      conv.batched ? run(op.inputs[0]) : context.checks.around(builder, op.inputs[0], conv.dims + 2, run);
  if (reachesDirectKernel(conv)) result = builder.call("aten::narrow", {result, -3, 0, conv.outputChannels});
  return {kernel, {call.relu && !fusesRelu ? builder.call("aten::relu", {result}) : result}};
}

Value* insertLookup(Builder& builder, const std::string& kernel, Value* packed, Value* indices, int64_t width,
                    bool rowwise) {
  Value* flat =
      builder.script("def f(indices: Tensor):\n    return indices.reshape([-1]).contiguous()", {indices});
  Value* found = nullptr;
  if (rowwise) {  // each index is a bag of its own
    Value* offsets = builder.script(
        "def f(flat: Tensor):\n    return torch.arange(flat.numel(), dtype=flat.dtype)", {flat});
    found = insertBag(builder, kernel, packed,
                      {flat, offsets, builder.constant(IValue()), builder.constant(false), false});
  } else {
    found = builder.call(kernel, {packed, flat, false});
  }
  return builder.script(
      "def f(rows: Tensor, indices: Tensor, width: int):\n    return rows.view(indices.size() + [width])",
      {found, indices, width});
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
  const bool isBag = hasFamily(node, Family::Bag), rowwise = table.usesRowExtremes;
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
  const auto runKernel = [&](Builder& here) {
    return insertLookup(here, kernel, packed, node->input(1), width, rowwise);
  };
  if (!rowwise || bits == 4) return {kernel, {runKernel(builder)}};
  const auto gatherAndUnpack = [&](Builder& arm) {
    Value* rows = arm.call("aten::embedding", {packed, node->input(1), -1, false, false});
    return arm.call("quantized::embedding_bag_byte_unpack", {rows});
  };
  Value* count = builder.call("aten::numel", {node->input(1)}, c10::IntType::get());
  Value* isFew = builder.call("aten::le", {count, kMaxUnpackedValues / width}, c10::BoolType::get());
  return {kernel, {builder.select(isFew, gatherAndUnpack, runKernel)}};
}

Lowered lowerWeighted(Builder& builder, const PlacedOp& op, const StaticCall& call,
                      const LoweringContext& context) {
  const auto conv = convOf(op.node, context.statics);
  return conv ? lowerConv(builder, op, *conv, call, context) : lowerLinear(builder, op, call, context);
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
