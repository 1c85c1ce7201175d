#include "quant/int8_paths.h"

#include "ops/table.h"

namespace jitquant {
namespace {

bool alwaysRaises(Block* block) {
  return std::any_of(block->nodes().begin(), block->nodes().end(), [](Node* node) {
    return node->kind() == prim::RaiseException ||
           (node->kind() == prim::If && std::ranges::all_of(node->blocks(), alwaysRaises));
  });
}

}  // namespace

Value* int8Of(Value* value, const Aliasing& aliasing) {
  Value* quantized = aliasing.isPinned(value) || tripleChoice(value) ? nullptr : dequantizedFrom(value);
  // Few kernels take a tensor that is quantized per channel.
  return quantized && !is(quantized->node(), "aten::quantize_per_channel") ? quantized : nullptr;
}

bool hasStableResults(Node* node, const Aliasing& aliasing) {
  return opOf(node) &&
         std::ranges::none_of(node->outputs(), [&](Value* output) { return aliasing.isPinned(output); });
}

std::vector<Use> int8Returns(Value* output, const Aliasing& aliasing) {
  std::vector<Use> returns;
  if (!isTensor(output) || aliasing.isPinned(output)) return returns;
  for (Block* arm : output->node()->blocks()) {
    const Use use(arm->return_node(), output->offset());
    // After an early return it is the code that follows which leaves the value unread, and dequantize would
    // not.
    if (valueOf(use)->node()->kind() == prim::Uninitialized && alwaysRaises(arm)) continue;
    if (!int8Of(valueOf(use), aliasing)) return {};
    returns.push_back(use);
  }
  return returns;
}

std::vector<Use> int8Operands(Node* node, const Aliasing& aliasing) {
  if (node->outputs().empty()) return {};
  if (node->kind() == prim::ListConstruct &&
      !node->output()->type()->isSubtypeOf(*c10::ListType::ofTensors()))
    return {};
  std::vector<Use> operands;
  for (size_t i = 0; i < node->inputs().size(); ++i) {
    Node* source = node->input(i)->node();
    const bool isEmptyList = source->kind() == prim::ListConstruct && source->inputs().empty();
    if (!isActivationUse({node, i}) || isEmptyList) continue;
    Value* quantized = int8Of(node->input(i), aliasing);
    if (!quantized || (is(node, "aten::stack") && !qparamsOrigin(quantized))) return {};
    operands.emplace_back(node, i);
  }
  return operands;
}

c10::ArrayRef<Value*> valueOutputs(Node* node) {
  return node->kind() == prim::ListUnpack ? node->outputs() : node->outputs().slice(0, 1);
}

bool staysInRange(Node* node, Value* quantized, StaticValues& statics) {
  if (!hasFamily(node, Family::Clamp)) return true;
  const auto bounds = boundsOf(node, statics);
  if (!bounds || (bounds->low <= 0 && bounds->high >= 0)) return bounds.has_value();
  // This bound keeps values away from zero. It must lie in the quantized range, and not round to zero.
  const auto qparams = knownQParams(quantized, statics);
  if (!qparams || feedsSensitiveOp(node->output())) return false;
  const double steps = (bounds->low > 0 ? bounds->low : bounds->high) / qparams->scale;
  const double value = steps + static_cast<double>(qparams->zeroPoint);
  return std::abs(steps) >= 1 && value >= 0 && value <= UInt8QParams::kQMax;
}

}  // namespace jitquant
