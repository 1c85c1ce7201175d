#include "compat/adopt.h"

#include "backend/torch/propagate.h"
#include "compat/fusible_form.h"
#include "compat/insert.h"
#include "ir/copy.h"
#include "ir/marks.h"
#include "ops/guards.h"
#include "quant/flow.h"

namespace jitquant {
namespace {

constexpr const char* kNotObserved = "its inputs and output were not all observed as quint8";

void propagateBlock(Block* block, Propagator& propagator, std::vector<PlacedOp>& placed) {
  for (Node* node : std::vector(block->nodes().begin(), block->nodes().end())) {
    for (Block* inner : node->blocks()) propagateBlock(inner, propagator, placed);
    if (node->kind() == prim::If) {
      propagator.throughBranch(node);
    } else if (isTorchKernel(node) && functionalName(node).ends_with("_prepack")) {
      markPacking(node->output());  // of a bag
    } else if (auto op = torchLeavesUnobserved(node) ? propagator.throughOp(node) : std::nullopt) {
      placed.push_back(std::move(*op));
    }
  }
}

struct PairReader {
  Reason read(PlacedOp& op) const {
    if (auto reason = guardOf(op.node, statics)) return reason;
    if (auto reason = readWeights(op)) return reason;
    if (auto reason = backend.lacksKernel(op.node, op.format)) return reason;
    if (auto reason = backend.exceedsLimits(op.node, op.format, statics)) return reason;
    return op.format.activations != ActivationMode::Static || readStatic(op) ? Reason() : kNotObserved;
  }

  bool hasDtype(Node* quantize, at::ScalarType dtype) const {
    return statics.number(quantize->inputs().back()) == static_cast<int>(dtype);
  }

  Reason readWeights(PlacedOp& op) const {
    op.format = formatOf(Precision::Static);
    for (const Use& use : weightUses(op.node)) {
      Node* quantize = pairQuantize(valueOf(use));
      Value* original = floatWeight(valueOf(use));
      if (quantize ? !hasDtype(quantize, at::kQInt8) : original == valueOf(use))
        return "its weight was not observed as qint8";
      op.weights.push_back(quantize ? RoundedWeight{original, quantize->output(), qparamsOfQuantize(quantize)}
                                    : RoundedWeight{original});
    }
    if (op.weights.empty()) return std::nullopt;
    if (!op.weights[0].quantized) {
      op.format = formatOf(Precision::Float16);
      op.inputs = {op.node->input(0)};
    } else if (Node* choice = tripleChoice(op.node->input(0))) {
      op.format = formatOf(Precision::Dynamic);
      op.inputs = {choice->input(0)};
      op.reducesRange = choice->input(1);
    }
    return std::nullopt;
  }

  bool readStatic(PlacedOp& op) const {
    Node* quantize = soleUser(fusedOutput(op.node, statics));
    if (!quantize || !is(quantize, "aten::quantize_per_tensor") ||
        quantize->owningBlock() != op.node->owningBlock() || !hasDtype(quantize, at::kQUInt8) ||
        isTensor(quantize->input(1)) || hasRule(op.node, Rule::Scalar) ||
        (isInPlace(op.node) && aliasing.isPinned(op.node->input(0)))) {
      return false;
    }
    op.output = quantize->output();
    op.outputQParams = qparamsOfQuantize(quantize);
    op.activation = fusedActivation(op.node, statics);
    if (op.activation) op.bounds = *boundsOf(op.activation, statics);
    for (const Use& use : activationUses(op.node))
      op.inputs.push_back(aliasing.isPinned(valueOf(use)) ? nullptr : dequantizedFrom(valueOf(use)));
    return !op.inputs.empty() && std::ranges::count(op.inputs, nullptr) == 0;
  }

  const Backend& backend;
  StaticValues& statics;
  const Aliasing aliasing;
};

void readLayers(Graph& graph, Layers& layers, std::vector<PlacedOp>& placed, const Backend& backend,
                StaticValues& statics) {
  std::unordered_map<Node*, size_t> propagated;
  for (size_t i = 0; i < placed.size(); ++i) propagated[placed[i].node] = i;
  const PairReader reader{backend, statics, Aliasing(graph)};
  for (Layer& layer : layers) {
    if (!layer.node || layer.node->owningGraph() != &graph) continue;
    if (const auto scalar = propagated.find(layer.node); scalar != propagated.end()) {
      placed[scalar->second].layer = &layer;
      layer.report.precision = Precision::Static;
      placed[scalar->second].format = layer.format();
    } else if (PlacedOp op{layer.node, &layer}; const Reason reason = reader.read(op)) {
      layer.decline(*reason);
    } else {
      layer.report.precision = precisionOf(op.format);
      placed.push_back(std::move(op));
    }
  }
}

}  // namespace

Module withPairsForObservers(const Module& prepared, QuantType type, const TorchBackend& backend,
                             Warnings& warnings) {
  Module copy = cloneModule(prepared);
  copy.eval();
  const Method forward = replaceObservers(copy, "forward", type, IfUncalibrated::Nothing, warnings);
  inlineAndFold(forward.graph);
  repairAndReplicate(copy, forward, type, {.engine = backend.engine(), .reachesAnyKernel = false});
  return copy;
}

Placement adoptPairs(Program& program, Layers& layers, const TorchBackend& backend, StaticValues& statics) {
  Placement placement;
  for (Method& method : program.methods) {
    Graph& graph = *method.graph;
    const Aliasing aliasing(graph);
    Propagator propagator(backend, statics, aliasing);
    propagateBlock(graph.block(), propagator, placement[&graph]);
    dropNeedlessDequantize(graph, aliasing);
    settlePlacement(graph, placement[&graph]);
  }
  layers = findLayers(program, statics);
  for (auto& [graph, placed] : placement) {
    readLayers(*graph, layers, placed, backend, statics);
    backend.protectLayout(*graph);
  }
  return placement;
}

}  // namespace jitquant
