#include "backend/native/graph/verify.h"

#include "backend/native/graph/channel_views.h"
#include "quant/pairs.h"
#include "quant/verify.h"

namespace jitquant::native {
namespace {

bool runsInFormat(const NativeOp& op, const Format& format) {
  const auto isType = [&](WeightType type, WeightFormat int8, WeightFormat int4) {
    return format.weights == (type == WeightType::Int8   ? int8
                              : type == WeightType::Int4 ? int4
                                                         : WeightFormat::Float32);
  };
  if (const auto* gemm = dynamic_cast<const GemmOp*>(&op))
    return isType(gemm->weightType, WeightFormat::Int8, WeightFormat::Int4) &&
           gemm->multipliesFloats() == (format.activations == ActivationMode::Float) &&
           gemm->isStatic() == (format.activations == ActivationMode::Static);
  if (const auto* lookup = dynamic_cast<const LookupOp*>(&op))
    return isType(lookup->weightType, WeightFormat::Table8, WeightFormat::Table4);
  return precisionOf(format) == (op.kind == OpKind::TiedEmbedding ? Precision::Table8 : Precision::PerRow);
}

void verifyOperands(NativeGraph& graph, const NativeOp& op, const std::string& where) {
  expect(op.ports.size() == op.node->inputs().size(), "each input of an op's node is a port", where);
  expect(op.input || op.kind == OpKind::Cat || op.kind == OpKind::Pointwise, "an op has an input", where);
  for (const Port* port : op.ports) {
    expect(dominates(port->get()->node(), op.node), "its operands exist before an op", where);
    if (port->role() != Role::Weight && port->role() != Role::InputQParams &&
        port->role() != Role::OutputQParams)
      continue;
    expect(graph.statics.isStatic(*port), "weights and qparams are static", where);
  }
}

void verifyEpilogue(NativeGraph& graph, EpilogueOp& op, const std::string& where) {
  expect((op.combine == runtime::Combine::None) == !op.other, "just an op that combines has another operand",
         where);
  if (!op.outputQParams) return;
  expect(op.spatialDims == 0 || op.outputLayout == Layout::NHWC, "a uint8 tensor is NHWC", where);
  for (const ChannelUse& use : channelUsesOf(op, graph)) {
    expect(use.reader, "only ops that take uint8 read it", where);
    const auto* gemm = dynamic_cast<const GemmOp*>(use.reader);
    if (!gemm || use.port != &gemm->input) continue;
    expect(gemm->isStatic(), "only a static layer reads uint8", where);
    if (graph.statics.identity(gemm->inputQParams) == graph.statics.identity(op.outputQParams)) continue;
    const auto written = graph.statics.tensor(op.outputQParams),
               read = graph.statics.tensor(gemm->inputQParams);
    expect(
        !written || !read || read->equal(written->slice(1, use.view.first, use.view.first + read->size(1))),
        "a layer reads uint8 with the qparams that its weights were packed for", where);
  }
}

}  // namespace

void verifyGraph(NativeGraph& graph, const std::string& after) {
  if (!isVerifying()) return;
  graph.script.lint();
  std::unordered_set<const Layer*> seen;
  for (Node* node : allNodes(graph.script)) {
    const NativeOp* op = graph.opAt(node);
    if (!op) {
      const Layer* layer = graph.layerAt(node);
      expect(!layer || layer->format().activations == ActivationMode::Float,
             "a quantized layer is a native op", layer ? layer->report.name : "");
      continue;
    }
    const std::string where =
        c10::str(op->schema().name, " in ", describePath(pathOf(node)), " after ", after);
    verifyOperands(graph, *op, where);
    auto* withEpilogue = graph.opAt<EpilogueOp>(node);
    if (withEpilogue) verifyEpilogue(graph, *withEpilogue, where);
    expect(!op->layer || (seen.insert(op->layer).second && runsInFormat(*op, op->layer->format())),
           "a layer has one op, in the format of the plan", where);
    for (const Layer* layer : op->fusedLayers)
      expect(seen.insert(layer).second, "a layer is fused once", where);
  }
}

void verifyEmitted(Graph& script) {
  if (!isVerifying()) return;
  for (Node* node : allNodes(script)) {
    const std::string kind = node->kind().toQualString();
    expect(!isPlaceholder(node), "each op is emitted", kind);
    expect(!isQuantize(node), "a native method makes no quantized tensor", pathOf(node));
    expect(!kind.starts_with("jitquant::") || node->maybeSchema(), "a call matches its schema", kind);
  }
}

}  // namespace jitquant::native
