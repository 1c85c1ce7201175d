#include "quant/links.h"

#include "ops/activation.h"
#include "ops/table.h"
#include "quant/workload.h"

namespace jitquant {
namespace {

struct LinkedTensor {
  Link link;
  Handover sizes;
};

// Whether the op can run on the int8 result of the layer before it.
bool followsItsInput(Node* node) {
  const Op* op = opOf(node);
  return op && (op->rule == Rule::Exact || op->keepsPrecision) && !node->inputs().empty();
}

}  // namespace

std::vector<Link> linksOf(const Layers& layers, const std::vector<Ladder>& ladders, const Backend& backend,
                          const Calibration& calibration, StaticValues& statics) {
  const auto outputSizeOf = [&](size_t ladder) {
    return elementsAt(layers[ladders[ladder].index].probes.back(), calibration);
  };
  std::vector<size_t> staticLadders;
  std::unordered_map<Value*, size_t> writers;
  for (size_t i = 0; i < ladders.size(); ++i) {
    const Layer& layer = layers[ladders[i].index];
    if (!layer.has(Precision::Static)) continue;
    staticLadders.push_back(i);
    writers[fusedOutput(layer.node, statics)] = i;
  }

  std::vector<LinkedTensor> tensors;
  std::unordered_map<Value*, size_t> positions;
  std::unordered_set<size_t> linkedWriters;
  for (const size_t reader : staticLadders) {
    const Layer& layer = layers[ladders[reader].index];
    for (size_t operand = 0; const Use& use : activationUses(layer.node)) {
      const double elements = elementsAt(layer.probes.at(operand++), calibration);
      const auto [position, isNew] = positions.try_emplace(valueOf(use), tensors.size());
      LinkedTensor& tensor = isNew ? tensors.emplace_back() : tensors[position->second];
      tensor.link.readers.push_back(reader);
      // A sum or a cat leaves int8 with the layer that feeds it.
      if (!hasRule(layer.node, Rule::Weighted)) tensor.sizes.elementsOfOps += elements;
      if (!isNew) continue;
      tensor.sizes.elements = elements;
      int passes = 0;
      Value* value = valueOf(use);
      for (; !writers.contains(value) && followsItsInput(value->node()); value = value->node()->input(0))
        passes += hasFamily(value->node(), Family::Pool) || hasFamily(value->node(), Family::Upsample);
      if (!writers.contains(value)) continue;
      tensor.link.writer = writers.at(value);
      linkedWriters.insert(writers.at(value));
      tensor.sizes.elementsOfOps += passes * std::max(elements, outputSizeOf(writers.at(value)));
    }
  }
  for (const size_t writer : staticLadders) {
    if (!linkedWriters.contains(writer))
      tensors.push_back({{writer, {}}, {.elements = outputSizeOf(writer)}});
  }

  std::vector<Link> links;
  for (auto& [link, handover] : tensors) {
    for (const size_t writer : {0, 1}) {
      for (const size_t readers : {0, 1, 2}) {
        handover.hasStaticWriter = writer == 1;
        handover.hasStaticReaders = readers > 0;
        handover.hasOtherReaders = readers < 2;
        link.times[writer][readers] = backend.cost(handover);
      }
    }
    links.push_back(std::move(link));
  }
  return links;
}

}  // namespace jitquant
