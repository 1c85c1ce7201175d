#include "quant/verify.h"

#include "analysis/aliasing.h"
#include "ops/conv.h"
#include "ops/table.h"
#include "quant/pairs.h"

namespace jitquant {

bool isVerifying() {
  static const bool verifying = std::getenv("JITQUANT_VERIFY") != nullptr;
  return verifying;
}

void expect(bool holds, std::string_view invariant, const std::string& where) {
  if (!holds) throw std::logic_error(c10::str("internal assert: expected that ", invariant, ", at ", where));
}

namespace {

void forEachNode(const Program& program, const std::function<void(Node*)>& check) {
  for (const Method& method : program.methods) {
    method.graph->lint();
    std::ranges::for_each(allNodes(*method.graph), check);
  }
}

void verifyRecord(const PlacedOp& op) {
  const std::string where = op.node->kind().toQualString();
  const auto precedes = [&](Value* value) { return dominates(value->node(), op.node); };
  expect(std::ranges::all_of(op.inputs, precedes), "its inputs exist before an op", where);
  expect(op.weights.size() == weightUses(op.node).size(), "each weight is rounded", where);
  for (const RoundedWeight& weight : op.weights) {
    expect(precedes(weight.original), "its weights exist before a layer", where);
    expect((op.format.weights == WeightFormat::Float16) == !weight.quantized,
           "a weight has its layer's format", where);
  }
  expect((op.format.activations == ActivationMode::Static) == (op.output != nullptr),
         "just a static op has an int8 result", where);
  expect(!op.layer || (op.layer->node == op.node && op.layer->format() == op.format),
         "a record agrees with the plan", where);
}

}  // namespace

void verifyFlat(const Program& program) {
  if (!isVerifying()) return;
  forEachNode(program, [&](Node* node) {
    const bool isKnown =
        calleeOf(node) && (!isModule(node->input(0)) || moduleAt(node->input(0), program.source));
    expect(!isKnown, "calls are inlined", describePath(pathOf(node)));
  });
  for (const Method& method : program.methods) {
    Aliasing::forEachNearlyPrivate(*method.graph, Aliasing::QuantPairs::Opaque, [](const auto& found) {
      expect(false, "readers follow a private write", found.write->kind().toQualString());
    });
  }
}

void verifyCanonical(const Program& program) {
  if (!isVerifying()) return;
  verifyFlat(program);
  StaticValues statics(program);
  forEachNode(program, [&](Node* node) {
    const auto conv = convOf(node, statics);
    expect(!conv || (conv->paddingMode != "same" && conv->paddingMode != "valid"), "padding is in numbers",
           pathOf(node));
    if (!isAnyOf(node, {"aten::matmul", "aten::mm"}) || node->inputs().size() != 2 ||
        statics.isStatic(node->input(0)))
      return;
    const auto matrix = statics.tensor(node->input(1));
    expect(!matrix || matrix->dim() != 2 || matrix->scalar_type() != at::kFloat ||
               matrix->layout() != at::kStrided,
           "a product with a constant matrix is a linear layer", pathOf(node));
  });
}

void verifyPlan(const Layers& layers, StaticValues& statics) {
  if (!isVerifying()) return;
  std::set<std::string> names;
  for (const Layer& layer : layers) {
    const std::string& name = layer.report.name;
    expect(names.insert(name).second, "names are unique", name);
    expect(layer.has(Precision::Float) != layer.report.reason.empty(), "just a float layer has a reason",
           name);
    expect(layer.has(Precision::Float) || !guardOf(layer.node, statics), "a planned layer passes its guard",
           name);
  }
}

void verifyPlacement(const Program& program, const Layers& layers, const Placement& placement) {
  if (!isVerifying()) return;
  std::unordered_set<const Node*> nodes;
  forEachNode(program, [&](Node* node) { nodes.insert(node); });
  std::unordered_map<const Layer*, int> records;
  for (const auto& placed : std::views::values(placement)) {
    for (const PlacedOp& op : placed) {
      expect(nodes.contains(op.node), "a record's op is in the graph", op.layer ? op.layer->report.name : "");
      if (op.layer && op.layer->has(Precision::Float)) continue;
      if (!op.weights.empty() || op.output) verifyRecord(op);
      ++records[op.layer];
    }
  }
  for (const Layer& layer : layers) {
    const bool runs = !layer.has(Precision::Float) && !layer.mergedInto;
    expect(records[&layer] == (runs ? 1 : 0), "a quantized layer has one record", layer.report.name);
  }
}

void verifyLowered(const Program& program, const Layers& layers) {
  if (!isVerifying()) return;
  bool allLowered = true;
  for (const Layer& layer : layers) {
    expect(layer.has(Precision::Float) == layer.report.kernel.empty(), "just a quantized layer has a kernel",
           layer.report.name);
    allLowered &= !layer.has(Precision::Float) || layer.scheme != kNoScheme;
  }
  // Pairs from torch's observers stay around a layer that no kernel fits.
  forEachNode(program, [&](Node* node) {
    const bool isRounded =
        std::ranges::any_of(weightUses(node), [](const Use& use) { return pairQuantize(valueOf(use)); });
    expect(!allLowered || (!isRounded && !is(node, "aten::_choose_qparams_per_tensor")),
           "each placed layer is a kernel", pathOf(node));
  });
}

}  // namespace jitquant
