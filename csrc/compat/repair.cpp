#include "compat/repair.h"

#include "backend/torch/limits.h"
#include "backend/torch/transposed.h"
#include "ops/guards.h"
#include "ops/table.h"
#include "quant/pairs.h"

namespace jitquant {
namespace {

std::vector<Value*> allPairs(Graph& graph) {
  std::vector<Value*> pairs;
  for (Node* node : allNodes(graph)) {
    if (node->outputs().size() == 1 && pairQuantize(node->output())) pairs.push_back(node->output());
  }
  return pairs;
}

void bypass(const Use& use) {
  use.user->replaceInput(use.offset, floatWeight(valueOf(use)));
}

// Whether the pair's input is new memory that nothing else refers to, so that its copy can take its place.
bool isFresh(Value* value) {
  Node* node = value->node();
  if (!soleUser(value)) return false;
  if (node->kind() == prim::If) {
    return std::ranges::all_of(node->blocks(), [&](Block* arm) {
      Value* result = arm->outputs()[value->offset()];
      return result->node()->owningBlock() == arm && isFresh(result);
    });
  }
  if (isInPlace(node))
    return node->input(0)->node()->owningBlock() == node->owningBlock() && isFresh(node->input(0));
  return hasRule(node, Rule::Weighted) || hasRule(node, Rule::Observed) || is(node, "aten::relu");
}

bool mayRunBetween(Node* writer, Node* definition, Node* reader) {
  for (Node* outer = writer->owningBlock()->owningNode(); outer; outer = outer->owningBlock()->owningNode()) {
    if (outer->kind() == prim::Loop && dominates(definition, outer) && outer->isBefore(reader)) return true;
  }
  return writer == reader || (writer->isAfter(definition) && writer->isBefore(reader));
}

Reason guardWeightPair(Node* node, Value* weight, const KernelFit& fit, StaticValues& statics) {
  if (auto reason = guardOf(node, statics)) return reason;
  if (auto reason = exceedsKernelLimits(node, formatOf(Precision::Static), fit.engine, statics))
    return reason;
  Node* quantize = pairQuantize(weight);
  if (!quantize) return exceedsKernelLimits(node, formatOf(Precision::Float16), fit.engine, statics);
  const auto conv = convOf(node, statics);
  if (conv && !conv->paddingMode.empty()) return "its padding is a string";
  // Under the other engines torch's kernel is right, and warnOfEngineBoundKernels has its say.
  if (conv && fit.reachesAnyKernel &&
      (reachesDirectKernel(*conv) || (fit.engine == at::QEngine::X86 && mayReachFaultyOneDnnKernel(*conv)))) {
    return "its kernel would give wrong numbers";
  }
  const bool perChannel = is(quantize, "aten::quantize_per_channel");
  return perChannel && conv && conv->transposed ? "its output channels are not on the first axis" : Reason();
}

}  // namespace

void warnOfEngineBoundKernels(Graph& graph, StaticValues& statics, Warnings& warnings) {
  const auto isBound = [&](Node* node) {
    const auto conv = convOf(node, statics);
    return conv && dequantizedFrom(node->input(1)) && mayReachFaultyOneDnnKernel(*conv);
  };
  if (std::ranges::any_of(allNodes(graph), isBound))
    warnings.push_back(
        "a transposed convolution will give wrong numbers if the file is loaded under the x86 engine on a "
        "CPU with "
        "VNNI, as it does after torch's pass; load it under this engine, or use jitquant.quantize_jit");
}

void dropUnusedTriples(Graph& graph) {
  for (Value* pair : allPairs(graph)) {
    if (!tripleChoice(pair)) continue;
    for (const Use& use : std::vector(pair->uses())) {
      const bool hasKernel =
          is(use.user, "aten::linear") && use.offset == 0 && pairQuantize(use.user->input(1));
      if (!hasKernel) bypass(use);
    }
    removeUnusedPair(pair);
  }
}

void dropPairsAroundWrites(Graph& graph, const Aliasing& aliasing) {
  for (Value* pair : allPairs(graph)) {
    if (!aliasing.isPinned(pair) || tripleChoice(pair)) continue;
    Node* quantize = pairQuantize(pair);
    const bool fresh = isFresh(quantize->input(0));
    const std::vector<Node*> writers = aliasing.writersOf(pair);
    for (const Use& use : std::vector(pair->uses())) {
      const bool unchanged = std::ranges::none_of(
          writers, [&](Node* writer) { return mayRunBetween(writer, quantize, use.user); });
      if (unchanged && hasRule(use.user, Rule::Weighted) && isActivationUse(use)) {
        dequantizeEachUse(quantize->output(), {use});
      } else if (!fresh) {
        bypass(use);
      }
    }
    // The one copy must not be matched as a kernel's input, as the kernel would miss the change.
    if (fresh && pair->hasUses())
      interpose(pair, [&] { return Builder::after(pair->node()).call("aten::alias", {pair}); });
  }
  removeDeadCode(graph);  // only now, since `aliasing` refers to the pairs
}

void dropUnusableWeightPairs(Graph& graph, StaticValues& statics, QuantType type, const KernelFit& fit) {
  for (Node* node : allNodes(graph)) {
    const Op* op = opOf(node);
    if (!op || (op->family != Family::Linear && op->family != Family::Conv)) continue;
    Value* weight = node->input(1);
    if (floatWeight(weight) == weight) continue;
    const auto tensor = statics.tensor(floatWeight(weight));
    // Static calibration has seen a weight that is computed from the inputs, as it has any activation.
    // Without its sizes, only FBGEMM is known to be right for a convolution.
    const bool hasSafeKernel = op->family == Family::Linear || fit.engine != at::QEngine::ONEDNN;
    const bool usable = type == QuantType::Static
                            ? (tensor ? !guardWeightPair(node, weight, fit, statics) : hasSafeKernel)
                            : op->family == Family::Linear && !guardWeightPair(node, weight, fit, statics);
    if (!usable) bypass({node, 1});
    if (!tensor || tensor->scalar_type() == at::kFloat) continue;
    bypass({node, 0});
    Value* result = node->output();
    if (soleUser(result) && hasRule(soleUser(result), Rule::Exact)) result = soleUser(result)->output(0);
    if (!soleUser(result) || !isQuantize(soleUser(result))) continue;
    for (const Use& use : soleUser(result)->output()->uses()) use.user->output()->replaceAllUsesWith(result);
  }
}

}  // namespace jitquant
