// Decides which tensors between two native ops are uint8. No other pass makes one. The qparams come from, in
// this order: the static layers that read the tensor; a sole reader that only moves values; its own range.
#include "backend/native/passes/common.h"
#include "backend/native/passes/output_qparams.h"
#include "ir/marks.h"

namespace jitquant::native {
namespace {

struct EdgeQParams {
  Operand table;                             // [2, channels or more]
  int64_t channels;                          // 0 if that is not known
  std::optional<int64_t> firstChannel = {};  // if they are a slice of the table
};

GemmOp* layerReading(const Reader& reader) {
  return reader.port->role() == Role::Input ? dynamic_cast<GemmOp*>(reader.op) : nullptr;
}

Match<EdgeQParams> qparamsOfLayers(const EpilogueOp& producer, const std::vector<GemmOp*>& layers,
                                   NativeGraph& graph) {
  bool isCalibratedHere = false;
  for (const GemmOp* layer : layers) {
    const auto* linear = dynamic_cast<const LinearOp*>(layer);
    if (!layer->isStatic() || (linear && !linear->prologue.isIdentity())) return {};  // it needs floats
    if (graph.statics.identity(layer->inputQParams) != graph.statics.identity(layers[0]->inputQParams))
      return Declined{"the layers that read it have different qparams"};
    isCalibratedHere |= layer->node->owningBlock() == producer.node->owningBlock();
  }
  // A reader in a branch has seen only some of the values, or none.
  if (!isCalibratedHere) return Declined{"it is read only in a branch or a loop"};
  return EdgeQParams{layers.back()->inputQParams.get(), layers.back()->geometry.inputChannels};
}

// A reader that only moves values loses nothing if they have its result's qparams already.
Match<EdgeQParams> qparamsThrough(const Reader& reader, NativeGraph& graph) {
  const EpilogueOp& op = *reader.op;
  if (!op.outputQParams || !op.hasEmptyEpilogue()) return {};
  if (const auto* resampling = dynamic_cast<const ResamplingOp*>(&op);
      resampling && resampling->onlySelects())
    return EdgeQParams{op.outputQParams.get(), op.outputQParamChannels};
  const auto* cat = dynamic_cast<const CatOp*>(&op);
  if (!cat) return {};
  int64_t first = 0, total = 0;
  for (const Port& part : cat->parts) {
    if (&part == reader.port) first = total;
    const int64_t channels = channelsOf(part, graph);
    if (channels == 0) return Declined{"the channels of another part of its cat are not known"};
    total += channels;
  }
  if (total != op.outputQParamChannels) return {};
  return EdgeQParams{op.outputQParams.get(), channelsOf(*reader.port, graph), first};
}

Match<EdgeQParams> matchEdge(const EpilogueOp& producer, NativeGraph& graph) {
  const std::vector<Use> uses = dataUses(producer.output());
  std::vector<Reader> readers;
  std::vector<GemmOp*> layers;
  for (const Use& use : uses) {
    const auto reader = readerAt(use, producer, graph);
    if (reader) readers.push_back(*reader);
    if (reader && layerReading(*reader)) layers.push_back(layerReading(*reader));
  }
  const bool isPinned = graph.aliasing.isPinned(producer.output());
  if (isPinned || readers.size() < uses.size()) {
    if (std::ranges::none_of(layers, &GemmOp::isStatic)) return {};
    return isPinned ? kChangedInPlace : Declined{"it is also returned, or read in float"};
  }
  if (!layers.empty()) return qparamsOfLayers(producer, layers, graph);
  if (readers.size() == 1 && readers[0].op->node->owningBlock() == producer.node->owningBlock())
    return qparamsThrough(readers[0], graph);
  // One more rounding pays only if it saves several readers their floats.
  const auto* gemm = readers.size() > 1 ? dynamic_cast<const GemmOp*>(&producer) : nullptr;
  const at::Tensor own = gemm ? calibratedOutputQParams(*gemm) : at::Tensor();
  if (!own.defined()) return {};
  return EdgeQParams{own, own.size(1)};
}

}  // namespace

void quantizeEdges(NativeGraph& graph) {
  const std::vector<EpilogueOp*> ops = graph.ops<EpilogueOp>();
  // Backwards, since qparams pass from a reader to what it reads.
  for (EpilogueOp* op : ops | std::views::reverse) {
    const auto found = graph.accept(matchEdge(*op, graph), op->node, "int8 result");
    if (!found) continue;
    Builder builder = Builder::before(op->node);
    Value* table = builder.reuse(materialize(found->table, builder));
    if (const auto first = found->firstChannel)
      table = markPacking(
          builder.contiguous(builder.call("aten::slice", {table, 1, *first, *first + found->channels, 1})));
    op->outputQParams = table;
    op->outputQParamChannels = found->channels;
    op->outputLayout = Layout::NHWC;
  }
}

}  // namespace jitquant::native
