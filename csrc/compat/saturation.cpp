#include "compat/saturation.h"

#include "ops/table.h"
#include "quant/pairs.h"

namespace jitquant {
namespace {

// The op with a fixed range whose grid a quantized tensor is on, or null.
Node* fixedRangeSource(Value* quantized) {
  Node* node = quantized->node();
  if (hasRule(node, Rule::Fixed)) return node;
  if (isQuantize(node)) {
    if (hasRule(node->input(0)->node(), Rule::Fixed)) return node->input(0)->node();
    Node* scale = node->input(1)->node();
    return is(scale, "aten::q_scale") ? fixedRangeSource(scale->input()) : nullptr;
  }
  if (node->kind() == prim::If) {
    for (Block* arm : node->blocks()) {
      if (Node* source = fixedRangeSource(arm->outputs()[quantized->offset()])) return source;
    }
  }
  const bool keepsGrid = hasRule(node, Rule::Exact) || hasRule(node, Rule::Inherit);
  return keepsGrid && !node->inputs().empty() ? fixedRangeSource(node->input(0)) : nullptr;
}

// A weight that is not known yet may be.
bool needsEightBits(Value* quantizedWeight, StaticValues& statics) {
  const auto weight = statics.tensor(quantizedWeight);
  return !weight || weight->int_repr().to(at::kInt).abs().max().item<int64_t>() > 64;
}

}  // namespace

void warnOfFullGrids(Graph& graph, StaticValues& statics, Warnings& warnings) {
  for (Node* node : allNodes(graph)) {
    if (!hasFamily(node, Family::Linear) && !hasFamily(node, Family::Conv)) continue;
    Value *input = dequantizedFrom(node->input(0)), *weight = dequantizedFrom(node->input(1));
    Node* source = input && weight ? fixedRangeSource(input) : nullptr;
    if (!source || !needsEightBits(weight, statics)) continue;
    return warnings.push_back(c10::str(
        functionalName(source), " fills all 8 bits, so the sums of the ", node->kind().toQualString(),
        " after it can saturate on x86 CPUs without VNNI, as they do after torch's pass; observe its weight "
        "with quant_min=-64 and quant_max=63, or use jitquant.quantize_jit"));
  }
}

}  // namespace jitquant
