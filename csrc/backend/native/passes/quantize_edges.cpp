// Decides which tensors between two native ops are uint8. No other pass makes one. The qparams come from, in
// this order: the static layers that read the tensor; a sole reader that only moves values; its own range.
// Where the tensor is split by its channels, each part has its own answer.
#include "backend/native/graph/channel_views.h"
#include "backend/native/passes/common.h"
#include "backend/native/passes/output_qparams.h"
#include "ir/marks.h"

namespace jitquant::native {
namespace {

// [2, channels]: all of `table`, or `count` of its columns from `first` on.
struct EdgeQParams {
  Operand table;
  int64_t first = 0, count = 0;
};

using ChannelUses = std::vector<ChannelUse>;

// A logarithm, a root, a divisor or a comparison can make a rounding error as large as the value.
bool toleratesRounding(const runtime::Program& program) {
  using enum runtime::Opcode;
  return std::ranges::all_of(program.instructions, [&](const runtime::Instruction& step) {
    if (step.opcode == Divide) return program.instructions[step.arguments[1]].opcode == Scalar;
    return std::ranges::count(std::array{Operand, Channel, Scalar, Negate, Abs, Tanh, Sigmoid, Silu, Gelu,
                                         GeluTanh, Add, Subtract, Multiply, Minimum, Maximum, Prelu},
                              step.opcode) > 0;
  });
}

GemmOp* layerReading(const ChannelUse& use) {
  return use.reader && use.port->role() == Role::Input ? dynamic_cast<GemmOp*>(use.reader) : nullptr;
}

bool takesUInt8(const ChannelUse& use) {
  if (!use.reader) return false;
  if (const GemmOp* layer = layerReading(use)) {
    const auto* linear = dynamic_cast<const LinearOp*>(layer);
    return layer->isStatic() && (!linear || linear->prologue.isIdentity());
  }
  const bool hasQParams = use.port->role() != Role::Input || use.reader->kind != OpKind::Matmul;
  return hasQParams && toleratesRounding(use.reader->program.code);
}

Match<EdgeQParams> qparamsOfLayers(const EpilogueOp& producer, const std::vector<GemmOp*>& layers,
                                   NativeGraph& graph) {
  bool isCalibratedHere = false;
  for (const GemmOp* layer : layers) {
    if (graph.statics.identity(layer->inputQParams) != graph.statics.identity(layers[0]->inputQParams))
      return Declined{"the layers that read it have different qparams"};
    isCalibratedHere |= layer->node->owningBlock() == producer.node->owningBlock();
  }
  // A reader in a branch has seen only some of the values, or none.
  if (!isCalibratedHere) return Declined{"it is read only in a branch or a loop"};
  return EdgeQParams{layers.back()->inputQParams.get()};
}

// A reader that only moves values loses nothing if they have its result's qparams already.
std::optional<EdgeQParams> qparamsThrough(const ChannelUse& use, NativeGraph& graph) {
  const EpilogueOp& op = *use.reader;
  if (!op.outputQParams || !op.hasEmptyEpilogue()) return std::nullopt;
  if (const auto* resampling = dynamic_cast<const ResamplingOp*>(&op);
      resampling && resampling->onlySelects())
    return EdgeQParams{op.outputQParams.get()};
  const auto* cat = dynamic_cast<const CatOp*>(&op);
  if (!cat || !cat->joinsChannels) return std::nullopt;
  EdgeQParams slice{op.outputQParams.get()};
  int64_t total = 0;
  for (const Port& part : cat->parts) {
    const int64_t channels = channelsOf(part, op.spatialDims, graph);
    if (channels == 0) return std::nullopt;
    if (&part == use.port) slice.first = total, slice.count = channels;
    total += channels;
  }
  return total == op.outputQParamChannels ? std::optional(slice) : std::nullopt;
}

// For the uses of one range of channels.
Match<EdgeQParams> matchPart(const EpilogueOp& producer, const ChannelUses& uses, NativeGraph& graph) {
  std::vector<GemmOp*> layers;
  for (const ChannelUse& use : uses) {
    if (GemmOp* layer = layerReading(use)) layers.push_back(layer);
  }
  if (!layers.empty()) return qparamsOfLayers(producer, layers, graph);
  const auto isHere = [&](const ChannelUse& use) {
    return use.reader->node->owningBlock() == producer.node->owningBlock();
  };
  if (const auto through =
          uses.size() == 1 && isHere(uses[0]) ? qparamsThrough(uses[0], graph) : std::nullopt)
    return *through;
  // One more rounding pays if it spares several readers their floats. For one reader, such as the sum after a
  // shortcut, it is taken only if that reader's result is rounded as coarsely.
  const auto* gemm = dynamic_cast<const GemmOp*>(&producer);
  const at::Tensor own = gemm && (uses.size() > 1 || uses[0].reader->outputQParams)
                             ? calibratedOutputQParams(*gemm)
                             : at::Tensor();
  if (!own.defined()) return {};
  return EdgeQParams{own, uses[0].view.first, uses[0].view.count};
}

struct FoundEdge {
  std::vector<EdgeQParams> parts;
  int64_t channels;  // 0 if that is not known
};

Match<FoundEdge> matchEdge(EpilogueOp& producer, NativeGraph& graph) {
  const ChannelUses uses = channelUsesOf(producer, graph);
  const auto isStaticLayer = [](const ChannelUse& use) { return layerReading(use) && takesUInt8(use); };
  const auto decline = [&](const Declined& why) {
    return std::ranges::any_of(uses, isStaticLayer) ? why : Match<FoundEdge>();
  };
  if (graph.aliasing.isPinned(producer.output())) return decline(kChangedInPlace);
  if (uses.empty() || !std::ranges::all_of(uses, takesUInt8))
    return decline({"it is also returned, or read in float"});
  if (producer.spatialDims > 0 && producer.outputLayout != Layout::NHWC) return {};

  std::map<std::pair<int64_t, int64_t>, ChannelUses> byRange;
  for (const ChannelUse& use : uses) byRange[{use.view.first, use.view.count}].push_back(use);
  FoundEdge edge{{}, channelsOf(producer.output(), producer.spatialDims, graph)};
  int64_t covered = 0;
  for (const auto& [range, own] : byRange) {
    if (range.first != covered || (range.second == 0 && byRange.size() > 1))
      return decline({"its channels are read in slices that overlap"});
    covered += range.second;
    const Match<EdgeQParams> part = matchPart(producer, own, graph);
    if (!part.found) return part.reason ? Declined{*part.reason} : Match<FoundEdge>();
    edge.parts.push_back(*part.found);
  }
  if (covered != 0 && covered != edge.channels) return decline({"some of its channels are not read"});
  // A reader may know the number where the producer does not.
  for (const ChannelUse& use : covered == 0 && edge.channels == 0 ? uses : ChannelUses()) {
    if (const GemmOp* layer = layerReading(use)) edge.channels = layer->geometry.inputChannels;
    if (uses.size() == 1 && dynamic_cast<const ResamplingOp*>(use.reader))
      edge.channels = use.reader->outputQParamChannels;
  }
  return edge;
}

}  // namespace

void quantizeEdges(NativeGraph& graph) {
  const std::vector<EpilogueOp*> ops = graph.ops<EpilogueOp>();
  // Backwards, since qparams pass from a reader to what it reads.
  for (EpilogueOp* op : ops | std::views::reverse) {
    const auto edge = graph.accept(matchEdge(*op, graph), op->node, "int8 result");
    if (!edge) continue;
    Builder builder = Builder::before(op->node);
    std::vector<Value*> tables;
    for (const auto& [table, first, count] : edge->parts)
      tables.push_back(insertQParamSlice(builder.reuse(materialize(table, builder)), first, count, builder));
    op->outputQParams =
        tables.size() == 1
            ? tables[0]
            : markPacking(builder.call("aten::cat", {builder.list(c10::TensorType::get(), tables), 1}));
    op->outputQParamChannels = edge->channels;
  }
}

}  // namespace jitquant::native
