#include "backend/torch/propagate.h"

#include "ops/table.h"
#include "quant/flow.h"
#include "quant/scalars.h"

namespace jitquant {
namespace {

// `make` gives the quantized tensor that stands for `value`, and all of its readers share one dequantize.
Value* readDequantized(Value* value, const std::function<Value*()>& make) {
  return dequantizedFrom(interpose(value, [&] {
    Value* quantized = make();
    Builder builder = Builder::after(quantized->node());
    return insertDequantize(builder, quantized);
  }));
}

}  // namespace

std::optional<PlacedOp> Propagator::throughOp(Node* node) {
  if (!hasStableResults(node, aliasing_) || whyNot(node, formatOf(Precision::Static), backend_, statics_))
    return std::nullopt;
  const Rule rule = opOf(node)->rule;
  if (rule == Rule::Exact) return throughExact(node);
  return rule == Rule::Inherit || rule == Rule::Fixed || rule == Rule::Scalar ? throughFloat(node)
                                                                              : std::nullopt;
}

void Propagator::throughBranch(Node* branch) {
  for (Value* output : branch->outputs()) {
    const std::vector<Use> returns = int8Returns(output, aliasing_);
    for (const Use& use : returns) use.user->replaceInput(use.offset, dequantizedFrom(valueOf(use)));
    if (!returns.empty()) readDequantized(output, [&] { return output->setType(c10::TensorType::get()); });
  }
}

std::optional<PlacedOp> Propagator::throughExact(Node* node) {
  const std::vector<Use> operands = int8Operands(node, aliasing_);
  if (operands.empty() || opOf(node)->schema == "aten::resize")
    return std::nullopt;  // which has no twin to run
  PlacedOp placed{.node = makeFunctional(node)};
  for (const Use& use : operands) {
    placed.inputs.push_back(
        backend_.inSafeLayout(placed.node, dequantizedFrom(placed.node->input(use.offset))));
    placed.node->replaceInput(use.offset, placed.inputs.back());
  }
  for (Value* output : valueOutputs(placed.node))
    readDequantized(output, [&] { return output->setType(c10::unshapedType(output->type())); });
  placed.output = placed.node->output(0);
  return placed;
}

std::optional<PlacedOp> Propagator::throughFloat(Node* node) {
  const Op& op = *opOf(node);
  Value* quantized = int8Of(node->input(0), aliasing_);
  if (!quantized || !staysInRange(node, quantized, statics_)) return std::nullopt;
  if (op.rule == Rule::Scalar && guardScalar(node, quantized, statics_)) return std::nullopt;
  if (Value* plain = backend_.inSafeLayout(node, quantized); plain != quantized)
    dequantizeEachUse(quantized = plain, {{node, 0}});
  node = makeFunctional(node);

  PlacedOp placed{.node = node, .inputs = {quantized}};
  Builder builder = Builder::after(node);
  placed.outputQParams = op.rule == Rule::Fixed    ? uint8QParams(builder, {op.scale, op.zeroPoint})
                         : op.rule == Rule::Scalar ? scalarQParams(builder, node, quantized, statics_)
                                                   : qparamsOfTensor(builder, quantized);
  placed.output = readDequantized(
      node->output(), [&] { return insertQuantize(builder, node->output(), placed.outputQParams); });
  return placed;
}

void dropNeedlessDequantize(Graph& graph, const Aliasing& aliasing) {
  for (Node* node : allNodes(graph)) {
    if (!hasRule(node, Rule::Metadata) || aliasing.isPinned(node->input(0))) continue;
    if (Value* quantized = dequantizedFrom(node->input(0))) node->replaceInput(0, quantized);
  }
}

void settlePlacement(Graph& graph, std::vector<PlacedOp>& placed) {
  std::unordered_map<Node*, size_t> lastNodes;
  for (size_t i = 0; i < placed.size(); ++i)
    lastNodes[placed[i].output ? placed[i].output->node() : placed[i].node] = i;
  removeDeadCode(graph);

  std::vector<PlacedOp> alive;
  for (Node* node : allNodes(graph)) {
    if (const auto entry = lastNodes.extract(node)) alive.push_back(std::move(placed[entry.mapped()]));
  }
  for (const size_t dead : std::views::values(lastNodes)) {
    if (Layer* layer = placed[dead].layer) {
      layer->decline("nothing reads its result");
      layer->node = nullptr;
    }
  }
  placed = std::move(alive);

  for (PlacedOp& op : placed) {
    Node* relu = hasRule(op.node, Rule::Scalar) ? soleUser(op.output) : nullptr;
    if (!relu || !is(relu, "aten::relu") || relu->owningBlock() != op.node->owningBlock()) continue;
    op.activation = relu;
    op.bounds = {.low = 0};
    op.output = relu->output();
  }
}

}  // namespace jitquant
