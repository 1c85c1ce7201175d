#include "backend/native/import.h"

#include "ir/marks.h"
#include "ops/guards.h"
#include "ops/table.h"

namespace jitquant::native {
namespace {

// By the reciprocal, as torch's own quantize ops do, so that both backends store the same weights.
constexpr const char* kQuantizeWeight = R"(
def f(weight: Tensor, scales: Tensor, zero_points: Tensor) -> Tensor:
    return ((weight * scales.reciprocal()).round() + zero_points).clamp(-128, 127).to(1)
)";

// An executor that optimizes widens each weight once; any other does so at each call.
void importWeightOnly(Node* node, Layer& layer, QParamSource& source, StaticValues& statics) {
  for (const Use& use : weightUses(node)) {
    Builder builder = Builder::before(use.user);
    std::vector<int64_t> shape(statics.tensor(valueOf(use))->dim(), 1);
    shape[0] = -1;
    const QParamValues qparams = source.weight(builder, valueOf(use), layer);
    const auto byRow = [&](Value* vector) {
      return builder.call("aten::reshape", {builder.toDtype(vector, at::kFloat), shape});
    };
    Value *scales = byRow(qparams.scale), *zeroPoints = byRow(qparams.zeroPoint);
    Value* stored = builder.script(kQuantizeWeight, {valueOf(use), scales, zeroPoints});
    Value* widened = markUnpacking(builder.toDtype(stored, at::kFloat));
    if (const auto known = statics.tensor(zeroPoints); !known || known->any().item<bool>())
      widened = builder.call("aten::sub", {widened, zeroPoints, 1});
    use.user->replaceInput(use.offset, builder.call("aten::mul", {widened, scales}));
  }
  layer.report.kernel = node->kind().toQualString();
}

// A layer that multiplies floats still runs in the runtime, which spares the layers around it a change of
// layout, and gives it an epilogue.
bool runsOnFloats(Node* node, const Layer& layer, const std::set<const void*>& floatTables,
                  NativeGraph& graph) {
  StaticValues& statics = graph.statics;
  // The quantizer would round a learned weight otherwise than training did.
  if ((!hasFamily(node, Family::Conv) && !hasFamily(node, Family::Linear)) || graph.needsGradient(node) ||
      guardOf(node, statics) || (layer.hasLearnedQParams && layer.has(Precision::WeightOnly)))
    return false;
  if (const auto conv = convOf(node, statics))
    return conv->paddingMode.empty() && geometryOf(*conv).isValid();
  // A packed copy of a weight that other code reads too, as a tied table does, would be stored twice.
  const at::Tensor weight = *statics.tensor(node->input(1));
  return weight.size(1) <= runtime::kMaxK &&
         !(layer.has(Precision::Float) && floatTables.contains(weight.const_data_ptr()));
}

void importInputQParams(GemmOp& op, const ActivationPlacement& placement) {
  const auto found = placement.layers.find(op.layer);
  if (found == placement.layers.end()) return;
  const auto& [perChannel, covariance, outputRange, inputSize] = found->second;
  op.inputCovariance = covariance;
  Builder builder = Builder::before(op.node);
  if (!op.layer->has(Precision::Static)) {
    if (perChannel && perChannel->factors.defined() && (perChannel->factors != 1).any().item<bool>())
      op.inputFactors = builder.constant(perChannel->factors);
    if (perChannel && perChannel->means.defined()) op.inputMeans = builder.constant(perChannel->means);
    return;
  }
  if (perChannel) {
    op.inputScale = builder.constant(perChannel->scale);
    op.inputZeroPoints = builder.constant(perChannel->zeroPoints);
    op.inputFactors = builder.constant(perChannel->factors);
    op.inputMeans = builder.constant(perChannel->means);
  } else {
    const QParamValues perTensor = placement.source.activation(builder, op.layer->probes[0]);
    op.inputScale = perTensor.scale;
    op.inputZeroPoints = builder.script(
        "def f(zero_point: int, channels: int):\n    return torch.full([channels], zero_point, dtype=6)",
        {perTensor.zeroPoint, op.geometry.inputChannels});
  }
  Value* factors = op.inputFactors ? op.inputFactors.get()
                                   : builder.script("def f(x: Tensor):\n    return torch.ones_like(x)",
                                                    {op.inputZeroPoints.get()});
  op.inputQParams =
      markPacking(builder.script("def f(factors: Tensor, scale: float, zeros: Tensor):\n    return "
                                 "torch.stack([factors * scale, zeros])",
                                 {factors, op.inputScale.get(), op.inputZeroPoints.get()}));
  op.outputRange = outputRange;
}

void importWeights(Weights& weights, Value* weight, Value* bias, Builder builder, StaticValues& statics) {
  weights.weight = weight;
  if (!isNone(bias, statics)) weights.bias = builder.unwrap(builder.reuse(bias));
}

NativeOp& importGemm(Node* node, Layer& layer, NativeGraph& graph, const ActivationPlacement& placement) {
  const auto conv = convOf(node, graph.statics);
  GemmOp& op = conv ? static_cast<GemmOp&>(graph.insert<ConvOp>(node)) : graph.insert<LinearOp>(node);
  op.layer = &layer;
  op.input = node->input(0);
  if (conv) {
    op.geometry = geometryOf(*conv);
  } else {
    const at::Tensor matrix = *graph.statics.tensor(node->input(1));
    op.geometry = {.inputChannels = matrix.size(1), .outputChannels = matrix.size(0)};
  }
  op.spatialDims = op.geometry.dims;
  op.weightType = layer.has(Precision::Float)  ? WeightType::Float32
                  : layer.has(Precision::Int4) ? WeightType::Int4
                                               : WeightType::Int8;
  op.isWeightOnly = layer.has(Precision::WeightOnly);
  importWeights(op.weights, node->input(1), node->input(2), Builder::before(op.node), graph.statics);
  importInputQParams(op, placement);
  return op;
}

runtime::Cell cellOf(Node* node) {
  const std::string_view kind = node->kind().toQualString();
  if (kind.starts_with("aten::lstm")) return runtime::Cell::Lstm;
  return kind.starts_with("aten::gru")   ? runtime::Cell::Gru
         : kind == "aten::rnn_tanh_cell" ? runtime::Cell::Tanh
                                         : runtime::Cell::Relu;
}

NativeOp& importRecurrent(Node* node, NativeGraph& graph) {
  const bool isCell = hasFamily(node, Family::Cell),
             hasBiases = isCell || torch::jit::constant_as<bool>(argument(node, "has_biases")) == true;
  RecurrentOp& op = graph.insert<RecurrentOp>(node, isCell ? OpKind::Cell : OpKind::Recurrent);
  Builder builder = Builder::before(op.node);
  op.input = node->input(0);
  op.cell = cellOf(node);
  for (const Use& use : weightUses(node))
    importWeights(op.weights.emplace_back(&op), valueOf(use),
                  hasBiases ? use.user->input(use.offset + 2) : nullptr, builder, graph.statics);
  op.inputWidth = graph.statics.tensor(op.weights[0].weight)->size(1);

  Value* state = argument(node, "hx");
  const auto part = [&](int64_t index) {
    const bool isLiteral = state->node()->kind() == prim::ListConstruct && soleUser(state) &&
                           state->node()->inputs().size() == 2;
    return isLiteral ? state->node()->input(index) : builder.call("aten::__getitem__", {state, index});
  };
  op.hidden = op.cell == runtime::Cell::Lstm ? part(0) : state;
  if (op.cell == runtime::Cell::Lstm) op.memory = part(1);
  if (isCell) return op;
  op.batchSizes = argument(node, "batch_sizes");
  op.bidirectional = argument(node, "bidirectional");
  op.batchFirst = op.batchSizes ? builder.constant(false) : argument(node, "batch_first");
  return op;
}

NativeOp& importLookup(Node* node, const Layer& layer, NativeGraph& graph) {
  EmbeddingBagOp* bag = hasFamily(node, Family::Bag) ? &graph.insert<EmbeddingBagOp>(node) : nullptr;
  LookupOp& op = bag ? static_cast<LookupOp&>(*bag) : graph.insert<EmbeddingOp>(node);
  op.input = node->input(1);
  op.table = node->input(0);
  op.width = graph.statics.tensor(op.table)->size(1);
  op.weightType = layer.has(Precision::Table4) ? WeightType::Int4 : WeightType::Int8;
  if (!bag) return op;
  bag->offsets = node->input(2);
  bag->mode = argument(node, "mode");
  bag->perSampleWeights = argument(node, "per_sample_weights");
  bag->includesLastOffset = argument(node, "include_last_offset");
  bag->paddingIndex = argument(node, "padding_idx");
  return op;
}

}  // namespace

runtime::Geometry geometryOf(const Conv& conv) {
  runtime::Geometry geometry{conv.transposed,    conv.batched,        conv.groups,
                             conv.inputChannels, conv.outputChannels, conv.dims};
  for (int64_t d = 0; d < conv.dims; ++d) {
    geometry.windows[runtime::kAxes - conv.dims + d] = {
        conv.window[d], conv.stride[d], conv.dilation[d], conv.padding[d],
        conv.padding[d] - (conv.transposed ? conv.outputPadding[d] : 0)};
  }
  return geometry;
}

void importLayers(NativeGraph& graph, const ActivationPlacement& placement, bool takesFloatLayers) {
  graph.removeDeadCode();
  std::set<const void*> floatTables;
  for (Node* node : allNodes(graph.script)) {
    const Layer* layer = graph.layerAt(node);
    const auto table = layer && layer->has(Precision::Float) && opOf(node)->isLookup()
                           ? graph.statics.tensor(node->input(0))
                           : std::nullopt;
    if (table && table->has_storage()) floatTables.insert(table->const_data_ptr());
  }
  for (Node* node : allNodes(graph.script)) {
    Layer* layer = graph.layerAt(node);
    if (!layer) continue;
    const bool isWeightOnly = layer->has(Precision::WeightOnly);
    if ((isWeightOnly || layer->has(Precision::Float)) &&
        !(takesFloatLayers && runsOnFloats(node, *layer, floatTables, graph))) {
      if (isWeightOnly) importWeightOnly(node, *layer, placement.source, graph.statics);
      continue;
    }
    NativeOp& op = opOf(node)->isRecurrent() ? importRecurrent(node, graph)
                   : opOf(node)->isLookup()  ? importLookup(node, *layer, graph)
                                             : importGemm(node, *layer, graph, placement);
    op.layer = layer;
    op.typicalInputSize = placement.layers.at(layer).typicalInputSize;
    for (Value* output : node->outputs()) {
      if (output->hasUses()) graph.replaceUses(output, op.node->output(output->offset()));
    }
    graph.remove(node);
  }
}

}  // namespace jitquant::native
