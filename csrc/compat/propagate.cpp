#include "compat/propagate.h"

#include "backend/torch/layout.h"
#include "backend/torch/limits.h"
#include "compat/detours.h"
#include "ops/table.h"
#include "quant/scalars.h"

namespace jitquant {
namespace {

void roundBounds(Node* clamp, Value* quantized) {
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

void dequantizeAllUses(Value* quantized) {
  dequantizeEachUse(quantized, std::vector(quantized->uses()));
}

struct FinalizePropagator {
  void visit(Block* block) {
    for (Node* node : std::vector(block->nodes().begin(), block->nodes().end())) {
      for (Block* inner : node->blocks()) visit(inner);
      if (node->kind() == prim::If) {
        throughBranch(node);
      } else if (torchLeavesUnobserved(node) && hasStableResults(node, aliasing) && hasKernel(node)) {
        hasRule(node, Rule::Exact) ? throughExact(node) : throughFloat(node);
      }
    }
  }

  bool hasKernel(Node* node) const {
    if (hasFamily(node, Family::Dropout)) return true;  // finalize fixes the mode later
    return !guardOf(node, statics) &&
           !exceedsKernelLimits(node, formatOf(Precision::Static), engine, statics) &&
           !(engine == at::QEngine::QNNPACK && isOpenClamp(node, statics));
  }

  Value* inSafeLayout(Node* node, Value* quantized) const {
    return misreadsLayout(node, quantized, engine) ? Builder::before(node).contiguous(quantized) : quantized;
  }

  void throughBranch(Node* branch) const {
    for (Value* output : branch->outputs()) {
      const std::vector<Use> returns = int8Returns(output, aliasing);
      for (const Use& use : returns) use.user->replaceInput(use.offset, dequantizedFrom(valueOf(use)));
      if (!returns.empty()) dequantizeAllUses(output->setType(c10::TensorType::get()));
    }
  }

  void throughExact(Node* node) const {
    const std::vector<Use> operands = int8Operands(node, aliasing);
    if (operands.empty()) return;
    for (const Use& use : operands)
      node->replaceInput(use.offset, inSafeLayout(node, dequantizedFrom(valueOf(use))));
    for (Value* output : valueOutputs(node))
      dequantizeAllUses(output->setType(c10::unshapedType(output->type())));
  }

  void throughFloat(Node* node) {
    const Op& op = *opOf(node);
    Value* quantized = int8Of(node->input(0), aliasing);
    if (!quantized || !staysInRange(node, quantized, statics)) return;
    if (op.rule == Rule::Scalar && guardScalarValue(node, statics)) return;
    if (Value* plain = inSafeLayout(node, quantized); plain != quantized)
      dequantizeEachUse(quantized = plain, {{node, 0}});

    // Torch's pass leaves no pair after a bare statement, and loses its effect. Its kernel needs none.
    if (bare.contains(node)) {
      node = makeFunctional(node);
      node->replaceInput(0, quantized);
      return dequantizeAllUses(node->output());
    }
    // Finalize may move a kernel that works in place ahead of the tensor's other readers.
    const bool ownsInput = isQuantize(quantized->node()) && soleUser(quantized);
    if (!hasInPlaceKernel(node) || !ownsInput) node = makeFunctional(node);
    if (op.rule == Rule::Scalar) node = avoidFaultyScalarKernels(node, quantized, statics);
    if (mustStayInPlace(node, aliasing)) {
      quantized = Builder::before(node).call("aten::detach", {quantized});
      dequantizeEachUse(quantized, {{node, 0}});
    }
    if (boundsOf(node, statics)) roundBounds(node, quantized);

    const std::vector<Use> uses = node->output()->uses();
    Builder builder = Builder::after(node);
    const QParamValues qparams = op.rule == Rule::Fixed ? uint8QParams(builder, {op.scale, op.zeroPoint})
                                                        : qparamsOfTensor(builder, quantized);
    dequantizeEachUse(insertQuantize(builder, node->output(), qparams), uses);
    sawScalar |= op.rule == Rule::Scalar;
  }

  const BareStatements& bare;
  at::QEngine engine;
  StaticValues& statics;
  const Aliasing& aliasing;
  bool sawScalar = false;
};

}  // namespace

bool torchLeavesUnobserved(Node* node) {
  const Op* op = opOf(node);
  if (!op || op->rule == Rule::Weighted || op->rule == Rule::Observed || op->rule == Rule::Metadata ||
      op->rule == Rule::Like)
    return false;
  // It does observe after clamp_, unless that is a bare statement.
  if (is(node, "aten::clamp_"))
    return std::ranges::any_of(node->output()->uses(),
                               [](const Use& use) { return hasRule(use.user, Rule::Weighted); });
  static const std::set<std::string> kObservedAfter{"aten::slice",
                                                    "aten::select",
                                                    "aten::narrow",
                                                    "aten::t",
                                                    "aten::split",
                                                    "aten::split_with_sizes",
                                                    "aten::unflatten",
                                                    "aten::pixel_shuffle",
                                                    "aten::pixel_unshuffle",
                                                    "aten::feature_dropout",
                                                    "aten::pad",
                                                    "aten::constant_pad_nd",
                                                    "aten::relu6"};
  return !kObservedAfter.contains(functionalName(node));
}

void BareStatements::note(Graph& graph) {
  for (Node* node : allNodes(graph)) {
    const bool keepsGrid = hasRule(node, Rule::Inherit) || hasRule(node, Rule::Fixed);
    if (keepsGrid && isInPlace(node) && !node->hasUses()) results_.insert(node->output()->unique());
  }
}

bool propagateForFinalize(Graph& graph, const BareStatements& bare, at::QEngine engine, StaticValues& statics,
                          const Aliasing& aliasing) {
  FinalizePropagator propagator{bare, engine, statics, aliasing};
  propagator.visit(graph.block());
  return propagator.sawScalar;
}

}  // namespace jitquant
