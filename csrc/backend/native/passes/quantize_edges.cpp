// Decides which tensors between two native ops are uint8. No other pass makes one. The qparams come from, in
// this order: the static layers that read the tensor; a reader that only moves values; its own range.
// Where the tensor is split by its channels, each range of them has its own answer.
#include "backend/native/graph/channel_views.h"
#include "backend/native/passes/common.h"
#include "backend/native/passes/output_qparams.h"
#include "ir/marks.h"

namespace jitquant::native {
namespace {

// The producer's channel c has column `c + shift` of the table.
struct EdgeQParams {
  Operand table;
  int64_t shift = 0;
  bool isWider = false;  // than the tensor, as that of a cat is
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

Match<EdgeQParams> qparamsOfLayers(const EpilogueOp& producer, const ChannelUses& uses, NativeGraph& graph) {
  const auto keyOf = [&](const ChannelUse& use) {
    return std::pair(graph.statics.identity(layerReading(use)->inputQParams), use.view.first);
  };
  bool isCalibratedHere = false;
  for (const ChannelUse& use : uses) {
    if (keyOf(use) != keyOf(uses[0])) return Declined{"the layers that read it have different qparams"};
    isCalibratedHere |= use.reader->node->owningBlock() == producer.node->owningBlock();
  }
  // A reader in a branch has seen only some of the values, or none.
  if (!isCalibratedHere) return Declined{"it is read only in a branch or a loop"};
  return EdgeQParams{layerReading(uses[0])->inputQParams.get(), -uses[0].view.first};
}

// A reader that only moves values loses nothing if they have its result's qparams already.
std::optional<EdgeQParams> qparamsThrough(const ChannelUse& use, NativeGraph& graph) {
  const EpilogueOp& op = *use.reader;
  if (!op.outputQParams || !op.hasEmptyEpilogue()) return std::nullopt;
  if (const auto* resampling = dynamic_cast<const ResamplingOp*>(&op);
      resampling && resampling->onlySelects())
    return EdgeQParams{op.outputQParams.get(), -use.view.first};
  const auto* cat = dynamic_cast<const CatOp*>(&op);
  if (!cat || !cat->joinsChannels) return std::nullopt;
  EdgeQParams slice{op.outputQParams.get(), 0, true};
  int64_t total = 0;
  for (const Port& part : cat->parts) {
    const int64_t channels = channelsOf(part, op.spatialDims, graph);
    if (channels == 0) return std::nullopt;
    if (&part == use.port) slice.shift = total - use.view.first;
    total += channels;
  }
  return total == op.outputQParamChannels ? std::optional(slice) : std::nullopt;
}

// Whether the qparams that come from this use span all values of the tensor, and so suit its other readers
// too. A crop has not seen them all, nor has a maximum the lowest.
bool spansAllValues(const ChannelUse& use, NativeGraph& graph) {
  if (use.view.isCropped) return false;
  if (layerReading(use)) return true;
  if (use.reader->kind != OpKind::Cat) return false;
  const ChannelUses later = channelUsesOf(*use.reader, graph);
  return later.size() != 1 || !later[0].reader ||
         (later[0].reader->kind == OpKind::Cat || layerReading(later[0])
              ? spansAllValues(later[0], graph)
              : later[0].reader->kind != OpKind::Pool);
}

// For the uses that read one range of channels.
Match<EdgeQParams> matchPart(const EpilogueOp& producer, const ChannelUses& uses, NativeGraph& graph) {
  ChannelUses layers;
  std::ranges::copy_if(uses, std::back_inserter(layers), layerReading);
  const auto spansAll = [&](const ChannelUse& use) { return spansAllValues(use, graph); };
  if (!layers.empty() && layers.size() < uses.size() && std::ranges::none_of(layers, spansAll))
    return Declined{"the layers that read it see only a part of it"};
  if (!layers.empty()) return qparamsOfLayers(producer, layers, graph);
  for (const ChannelUse& use : uses) {
    const bool suitsAll = use.reader->node->owningBlock() == producer.node->owningBlock() &&
                          (uses.size() == 1 || spansAll(use));
    if (const auto through = suitsAll ? qparamsThrough(use, graph) : std::nullopt) return *through;
  }
  // One more rounding pays if it spares several readers their floats. For one reader, such as the sum after a
  // shortcut, it is taken only if that reader's result is rounded as coarsely.
  const at::Tensor own = uses.size() != 1 || uses[0].reader->outputQParams
                             ? calibratedOutputQParams(producer, graph)
                             : at::Tensor();
  if (!own.defined()) return {};
  return EdgeQParams{own};
}

struct FoundEdge {
  struct Part {
    EdgeQParams qparams;
    int64_t first, count;  // of the channels; with a count of 0, all of the table
  };

  std::vector<Part> parts;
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

  FoundEdge edge{{}, channelsOf(producer.output(), producer.spatialDims, graph)};
  std::set<int64_t> ends{edge.channels};
  for (const ChannelUse& use : uses) {
    if (use.view.count == 0) continue;
    if (edge.channels == 0) return {};
    ends.insert(use.view.first + use.view.count);
    if (use.view.first > 0) ends.insert(use.view.first);
  }
  for (int64_t first = 0; const int64_t end : ends) {
    ChannelUses readers;
    std::ranges::copy_if(uses, std::back_inserter(readers), [&](const ChannelUse& use) {
      return use.view.count == 0 || (use.view.first <= first && first < use.view.first + use.view.count);
    });
    const Match<EdgeQParams> part = matchPart(producer, readers, graph);
    if (!part.found) return part.reason ? Declined{*part.reason} : Match<FoundEdge>();
    edge.parts.push_back({*part.found, first, ends.size() > 1 || part.found->isWider ? end - first : 0});
    first = end;
  }
  // A reader may know the number where the producer does not.
  for (const ChannelUse& use : edge.channels == 0 ? uses : ChannelUses()) {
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
    for (const auto& [qparams, first, count] : edge->parts) {
      Value* table = builder.reuse(materialize(qparams.table, builder));
      tables.push_back(insertQParamSlice(table, first + qparams.shift, count, builder));
    }
    op->outputQParams =
        tables.size() == 1
            ? tables[0]
            : markPacking(builder.call("aten::cat", {builder.list(c10::TensorType::get(), tables), 1}));
    op->outputQParamChannels = edge->channels;
  }
}

}  // namespace jitquant::native
