#include "qdq/propagate.h"

#include "ops/activation.h"
#include "ops/guards.h"
#include "ops/table.h"
#include "qdq/detours.h"
#include "qdq/scalars.h"

namespace jitquant {
namespace {

const Symbol& int8Mark() {
  static const Symbol mark = Symbol::attr("int8");
  return mark;
}

bool isEmptyList(Value* value) {
  return value->node()->kind() == prim::ListConstruct && value->node()->inputs().empty();
}

}  // namespace

Value* Propagator::int8Of(Value* value) const {
  Value* quantized = aliasing_.isPinned(value) || tripleChoice(value) ? nullptr : dequantizedFrom(value);
  // Few kernels take a tensor that is quantized per channel.
  return quantized && !is(quantized->node(), "aten::quantize_per_channel") ? quantized : nullptr;
}

void Propagator::dequantizeUses(Value* quantized, const std::vector<Use>& uses) {
  if (target_ == Target::TorchFinalize) return dequantizeEachUse(quantized, uses);
  Builder builder = Builder::after(quantized->node());
  Value* shared = insertDequantize(builder, quantized);
  for (const Use& use : uses) use.user->replaceInput(use.offset, shared);
}

Node* Propagator::propagate(Node* node) {
  if (node->kind() == prim::If) return throughBranch(node);
  const Op* op = opOf(node);
  if (!op || std::ranges::any_of(node->outputs(), [&](Value* output) { return aliasing_.isPinned(output); }))
    return nullptr;
  // Torch's finalize fixes the mode later, so it is not known here.
  const bool modeIsOpen = target_ == Target::TorchFinalize && op->schema == "aten::dropout";
  if (!modeIsOpen && guardOf(node, statics_)) return nullptr;
  if (op->rule == Rule::Exact) return throughExact(node);
  return op->rule == Rule::Inherit || op->rule == Rule::Fixed || op->rule == Rule::Scalar ? throughFloat(node)
                                                                                          : nullptr;
}

bool Propagator::propagateAll(Block* block) {
  bool scalars = false;
  for (Node* node : std::vector(block->nodes().begin(), block->nodes().end())) {
    for (Block* inner : node->blocks()) scalars |= propagateAll(inner);
    if (const Op* op = opOf(node); op && !op->torchPropagates) continue;
    // torch's prepare_jit does observe after clamp_, unless it is a bare statement.
    const auto feedsLayer = [](const Use& use) { return hasRule(use.user, Rule::Weighted); };
    if (is(node, "aten::clamp_") && std::ranges::none_of(node->output()->uses(), feedsLayer)) continue;
    Node* result = propagate(node);
    scalars |= result && hasRule(result, Rule::Scalar);
  }
  return scalars;
}

Node* Propagator::throughBranch(Node* branch) {
  bool changed = false;
  for (Value* output : branch->outputs()) {
    std::vector<Node*> returns;
    for (Block* arm : branch->blocks()) {
      if (arm->outputs()[output->offset()]->node()->kind() != prim::Uninitialized)
        returns.push_back(arm->return_node());
    }
    const auto isInt8 = [&](Node* end) { return int8Of(end->input(output->offset())) != nullptr; };
    if (!isTensor(output) || aliasing_.isPinned(output) || returns.empty() ||
        !std::ranges::all_of(returns, isInt8))
      continue;
    for (Node* end : returns) end->replaceInput(output->offset(), int8Of(end->input(output->offset())));
    dequantizeUses(output->setType(c10::TensorType::get()), std::vector(output->uses()));
    changed = true;
  }
  return changed ? branch : nullptr;
}

Node* Propagator::throughExact(Node* node) {
  const Op* op = opOf(node);
  std::vector<size_t> inputs;
  for (size_t i = 0; i < node->inputs().size(); ++i) {
    if (!isActivationUse({node, i}) || isEmptyList(node->input(i))) continue;
    if (!int8Of(node->input(i))) return nullptr;
    inputs.push_back(i);
  }
  if (inputs.empty() || node->outputs().empty()) return nullptr;
  if (node->kind() == prim::ListConstruct &&
      !node->output()->type()->isSubtypeOf(*c10::ListType::ofTensors()))
    return nullptr;
  if (op->schema == "aten::stack" && !gridOrigin(int8Of(node->input(0)))) return nullptr;

  if (target_ == Target::OwnLowering) {
    if (op->schema == "aten::resize") return nullptr;
    node = makeFunctional(node);
    if (op->batchRank > 0 || op->guard == guardPad) node->i_(int8Mark(), 1);
  }
  for (size_t i : inputs) node->replaceInput(i, withSafeLayout(node, int8Of(node->input(i)), target_));
  // The second output of max, min and sort holds indices.
  for (Value* output : node->kind() == prim::ListUnpack ? node->outputs() : node->outputs().slice(0, 1)) {
    dequantizeUses(output->setType(c10::unshapedType(output->type())), std::vector(output->uses()));
  }
  return node;
}

Node* Propagator::throughFloat(Node* node) {
  const Op* op = opOf(node);
  Value* quantized = int8Of(node->input(0));
  if (!quantized || (op->rule == Rule::Scalar ? guardScalar(node, quantized, target_, statics_).has_value()
                                              : !staysInRange(node, quantized)))
    return nullptr;
  if (Value* plain = withSafeLayout(node, quantized, target_); plain != quantized)
    dequantizeEachUse(quantized = plain, {{node, 0}});
  // Torch's pass leaves no pair after a bare statement, and loses its effect. Its kernel needs none.
  if (target_ == Target::TorchFinalize && isBareStatement(node)) {
    node = makeFunctional(node);
    node->replaceInput(0, quantized);
    dequantizeEachUse(node->output(), std::vector(node->output()->uses()));
    return node;
  }
  // Torch's finalize may move a kernel that works in place ahead of the tensor's other readers.
  const bool ownsInput = isQuantize(quantized->node()) && soleUser(quantized);
  if (!op->int8InPlace || !ownsInput || target_ == Target::OwnLowering) node = makeFunctional(node);
  if (target_ == Target::TorchFinalize && op->rule == Rule::Scalar)
    node = avoidFaultyScalarKernels(node, quantized, statics_);
  if (target_ == Target::TorchFinalize && mustStayInPlace(node, aliasing_)) {
    quantized = Builder::before(node).call("aten::detach", {quantized});
    dequantizeEachUse(quantized, {{node, 0}});
  }
  if (target_ == Target::TorchFinalize && boundsOf(node, statics_)) roundBounds(node, quantized);

  if (target_ == Target::OwnLowering) node->i_(int8Mark(), 1);

  const std::vector<Use> uses = node->output()->uses();
  Builder builder = Builder::after(node);
  const bool modelled = op->rule == Rule::Scalar && target_ == Target::OwnLowering;
  const QParamValues qparams = op->rule == Rule::Fixed ? uint8QParams(builder, {op->scale, op->zeroPoint})
                               : modelled              ? scalarQParams(builder, node, quantized, statics_)
                                                       : qparamsOfTensor(builder, quantized);
  dequantizeUses(insertQuantize(builder, node->output(), qparams), uses);
  return node;
}

bool Propagator::staysInRange(Node* node, Value* quantized) {
  const std::string_view schema = opOf(node)->schema;
  if (schema != "aten::clamp" && schema != "aten::hardtanh") return true;
  const auto bounds = boundsOf(node, statics_);
  // qnnpack wants both bounds.
  const bool open = bounds && (std::isinf(bounds->low) || std::isinf(bounds->high));
  if (open && (target_ == Target::OwnLowering || engineIs(at::QEngine::QNNPACK))) return false;
  if (!bounds || (bounds->low <= 0 && bounds->high >= 0)) return bounds.has_value();
  // This bound keeps values away from zero. It must lie on the grid, and not round to zero.
  const auto grid = knownGrid(quantized, statics_);
  if (!grid || feedsSensitiveOp(node->output())) return false;
  const double steps = (bounds->low > 0 ? bounds->low : bounds->high) / grid->scale;
  const double level = steps + static_cast<double>(grid->zeroPoint);
  return std::abs(steps) >= 1 && level >= 0 && level <= 255;
}

void Propagator::roundBounds(Node* clamp, Value* quantized) {
  Builder builder = Builder::before(clamp);
  for (size_t i = 1; i < clamp->inputs().size(); ++i) {
    Value* bound = clamp->input(i);
    if (bound->mustBeNone()) continue;
    Value* none = builder.constant(IValue());
    Value* tensor = builder.call("aten::scalar_tensor", {bound, at::kFloat, none, none, none});
    Value* rounded = insertPair(builder, tensor, qparamsOfTensor(builder, quantized));
    clamp->replaceInput(i, builder.call("aten::item", {rounded}, c10::FloatType::get()));
  }
}

bool isPropagated(const Node* node) {
  return node->hasAttribute(int8Mark());
}

void dropNeedlessDequantize(Graph& graph, const Aliasing& aliasing) {
  for (Node* node : allNodes(graph)) {
    if (!hasRule(node, Rule::Metadata) || aliasing.isPinned(node->input(0))) continue;
    if (Value* quantized = dequantizedFrom(node->input(0))) node->replaceInput(0, quantized);
  }
}

}  // namespace jitquant
