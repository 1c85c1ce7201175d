#include "backend/native/passes.h"
#include "ir/marks.h"
#include "ops/guards.h"
#include "ops/table.h"
#include "quant/weights.h"

namespace jitquant {
namespace {

// From one number for each input channel to one for each column of the matrices.
constexpr const char* kByColumn = R"(
def f(values: Tensor, matrices: int, phases: int, taps: int) -> Tensor:
    return values.reshape([matrices, 1, -1]).repeat([phases, 1, taps])
)";

constexpr const char* kLevels = R"(
def f(packed: Tensor, outputs: int, depth: int) -> Tensor:
    return packed.permute([0, 1, 3, 2, 4]).flatten(3).flatten(1, 2).narrow(1, 0, outputs).narrow(2, 0, depth).float()
)";

// The mean that rounding the weights adds to each output.
constexpr const char* kMeanError = R"(
def f(levels: Tensor, columns: Tensor, matrices: Tensor, means: Tensor) -> Tensor:
    return ((levels * columns[0].reshape([levels.size(0), -1, 1]) - matrices) * means).sum([2]).flatten()
)";

constexpr const char* kChannelTable = R"(
def f(columns: Tensor, scale: float, bias: Tensor, shift: Tensor) -> Tensor:
    return torch.stack([columns[0] * scale, bias, columns[1], shift])
)";

struct PackedLayer {
  Value *matrices, *packed, *channels;
};

class Packer {
 public:
  Packer(Builder& builder, const runtime::Geometry& geometry, StaticValues& statics)
      : builder_(builder), geometry_(geometry), statics_(statics) {}

  PackedLayer pack(Value* weight, Value* bias, int64_t bits, const ChannelQParams& input) {
    Value* matrices =
        geometry_.dims == 0
            ? builder_.call("aten::unsqueeze", {weight, 0})
            : markPacking(builder_.call("jitquant::arrange_conv", {weight, geometry_.fields()}));
    if (input.factors) matrices = builder_.call("aten::mul", {matrices, byColumn(input.factors)});
    const std::vector<TypePtr> two(2, c10::TensorType::get());
    Node* both = geometry_.isDepthwise()
                     ? builder_.node("jitquant::pack_depthwise",
                                     {builder_.call("aten::flatten", {matrices, 1, -1})}, two)
                     : builder_.node("jitquant::pack_weight", {matrices, bits, geometry_.taps()}, two);
    Value *packed = markPacking(both->output(0)), *columns = both->output(1);

    Value* shift =
        builder_.script("def f(columns: Tensor):\n    return torch.zeros_like(columns[0])", {columns});
    bias = isNone(bias, statics_) ? shift
                                  : builder_.call("aten::repeat", {builder_.unwrap(builder_.reuse(bias)),
                                                                   std::vector{geometry_.phases()}});
    if (input.scale) {
      Value* levels =
          geometry_.isDepthwise()
              ? builder_.script("def f(packed: Tensor):\n    return packed.t().unsqueeze(1).float()",
                                {packed})
              : builder_.script(kLevels, {packed, geometry_.gemmN(), geometry_.gemmK()});
      shift = builder_.script(
          "def f(levels: Tensor, zeros: Tensor):\n    return (levels * zeros).sum([2]).flatten()",
          {levels, byColumn(input.zeroPoints)});
      if (input.means) {
        Value* means = byColumn(builder_.call("aten::div", {input.means, input.factors}));
        bias = builder_.call("aten::sub",
                             {bias, builder_.script(kMeanError, {levels, columns, matrices, means}), 1});
      }
    }
    return {matrices, packed,
            markPacking(builder_.script(kChannelTable,
                                        {columns, input.scale ? Operand(input.scale) : 1.0, bias, shift}))};
  }

 private:
  Value* byColumn(Value* values) {
    return builder_.script(kByColumn, {values, geometry_.matrices(), geometry_.phases(), geometry_.taps()});
  }

  Builder& builder_;
  const runtime::Geometry geometry_;
  StaticValues& statics_;
};

runtime::Geometry geometryOfMatrix(Value* weight, StaticValues& statics) {
  const at::Tensor matrix = *statics.tensor(weight);
  return {.inputChannels = matrix.size(1), .outputChannels = matrix.size(0)};
}

Operand insertGrid(Builder& builder, const ChannelQParams& qparams) {
  if (!qparams.scale) return IValue();
  Value* factors = qparams.factors ? qparams.factors
                                   : builder.script("def f(x: Tensor):\n    return torch.ones_like(x)",
                                                    {qparams.zeroPoints});
  return markPacking(
      builder.script("def f(factors: Tensor, scale: float, zeros: Tensor):\n    return torch.stack([factors "
                     "* scale, zeros])",
                     {factors, qparams.scale, qparams.zeroPoints}));
}

Node* callProduct(const PlacedOp& op, NativeGraph& native, std::vector<Head>& heads) {
  Node* node = op.node;
  Builder builder = Builder::before(node);
  const auto conv = convOf(node, native.statics);
  const runtime::Geometry geometry =
      conv ? geometryOf(*conv) : geometryOfMatrix(node->input(1), native.statics);
  const int64_t bits = op.layer->has(Precision::Float) ? 32 : op.layer->has(Precision::Int4) ? 4 : 8;
  const ChannelQParams qparams = op.insertInputQParams ? op.insertInputQParams(builder) : ChannelQParams();
  const PackedLayer layer =
      Packer(builder, geometry, native.statics).pack(node->input(1), node->input(2), bits, qparams);
  std::vector<Operand> arguments{node->input(0), insertGrid(builder, qparams), false, layer.packed,
                                 layer.channels};
  if (conv) {
    arguments.emplace_back(geometry.fields());
    arguments.push_back(qparams.factors && !qparams.scale
                            ? Operand(builder.call("aten::reciprocal", {qparams.factors}))
                            : IValue());
  } else {
    arguments.insert(arguments.end(), {geometry.inputChannels, codeOf(runtime::Norm::None), IValue(), 0.0});
    if (bits == 8)
      heads.push_back({layer.matrices, layer.packed, layer.channels, geometry.outputChannels,
                       geometry.inputChannels, qparams.scale});
  }
  Node* call = insertWithEpilogue(builder, conv ? "jitquant::conv" : "jitquant::linear", arguments)->node();
  if (op.outputRange.defined()) native.outputRanges[call] = op.outputRange;
  return call;
}

runtime::Cell cellOf(Node* node) {
  const std::string_view kind = node->kind().toQualString();
  if (kind.starts_with("aten::lstm")) return runtime::Cell::Lstm;
  return kind.starts_with("aten::gru")   ? runtime::Cell::Gru
         : kind == "aten::rnn_tanh_cell" ? runtime::Cell::Tanh
                                         : runtime::Cell::Relu;
}

Node* callRecurrent(Node* node, StaticValues& statics) {
  Builder builder = Builder::before(node);
  const bool isCell = hasFamily(node, Family::Cell),
             hasBiases = isCell || torch::jit::constant_as<bool>(argument(node, "has_biases")) == true;
  const std::vector<Use> uses = weightUses(node);
  std::vector<Value*> weights, tables;
  for (const Use& use : uses) {
    Value* bias = hasBiases ? use.user->input(use.offset + 2) : nullptr;
    const PackedLayer layer =
        Packer(builder, geometryOfMatrix(valueOf(use), statics), statics).pack(valueOf(use), bias, 8, {});
    weights.push_back(builder.call("aten::flatten", {layer.packed, 0, -1}));
    tables.push_back(layer.channels);
  }
  const auto joined = [&](const char* how, const std::vector<Value*>& parts) {
    return markPacking(builder.call(how, {builder.list(c10::TensorType::get(), parts), 0}));
  };
  const runtime::Cell cell = cellOf(node);
  Value* state = argument(node, "hx");
  const auto part = [&](int64_t index) {
    const bool isLiteral = state->node()->kind() == prim::ListConstruct && soleUser(state) &&
                           state->node()->inputs().size() == 2;
    return isLiteral ? state->node()->input(index) : builder.call("aten::__getitem__", {state, index});
  };
  const bool isLstm = cell == runtime::Cell::Lstm;
  std::vector<Operand> arguments{node->input(0),
                                 isLstm ? part(0) : state,
                                 isLstm ? Operand(part(1)) : IValue(),
                                 joined("aten::cat", weights),
                                 joined("aten::stack", tables),
                                 statics.tensor(valueOf(uses[0]))->size(1),
                                 codeOf(cell)};
  if (isCell)
    return builder.node("jitquant::cell", arguments, std::vector<TypePtr>(2, c10::TensorType::get()));
  Value* batchSizes = argument(node, "batch_sizes");
  arguments.insert(arguments.begin() + 1, batchSizes ? Operand(batchSizes) : IValue());
  arguments.insert(arguments.end(), {argument(node, "bidirectional"),
                                     batchSizes ? Operand(false) : argument(node, "batch_first")});
  return builder.node("jitquant::recurrent", arguments, std::vector<TypePtr>(3, c10::TensorType::get()));
}

}  // namespace

void callLayers(NativeGraph& native, std::vector<Head>& heads) {
  for (Node* node : allNodes(native.graph)) {
    const auto found = native.records.find(node);
    if (found == native.records.end() || found->second->layer->followsKernels || opOf(node)->isLookup())
      continue;
    const PlacedOp& op = *native.records.extract(found).mapped();
    if (op.layer->has(Precision::WeightOnly)) {
      widenStoredWeights(op, native.statics);
      op.layer->report.kernel = node->kind().toQualString();
      continue;
    }
    Node* call =
        opOf(node)->isRecurrent() ? callRecurrent(node, native.statics) : callProduct(op, native, heads);
    if (!op.layer->has(Precision::Float)) op.layer->report.kernel = call->kind().toQualString();
    std::vector<Value*> outputs;
    std::ranges::copy_if(node->outputs(), std::back_inserter(outputs), &Value::hasUses);
    for (Value* output : outputs) native.replace(output, call->output(output->offset()));
  }
}

}  // namespace jitquant
