//   linear(norm(x))      becomes      linear(x), which normalizes each row as it quantizes it
#include "backend/native/passes/common.h"
#include "ops/table.h"

namespace jitquant::native {
namespace {

// Each reader computes the norm again. Three are a query, a key and a value.
constexpr size_t kMaxReadersOfNorm = 3;

Match<std::vector<LinearOp*>> matchLinearReaders(const NormOp& norm, NativeGraph& graph) {
  const std::vector<Use> uses = graph.isWritten(norm.input) ? norm.output()->uses() : dataUses(norm.output());
  std::vector<LinearOp*> readers;
  for (const Use& use : uses) {
    auto* linear = graph.opAt<LinearOp>(use.user);
    if (linear && graph.portAt(use) == &linear->input && linear->prologue.isIdentity())
      readers.push_back(linear);
  }
  if (readers.empty()) return {};
  const auto readsSameInput = [&](LinearOp* linear) {
    return graph.isUnchangedBetween(norm.input, norm.node, linear->node);
  };
  if (!graph.isNeverWritten(norm.output()) || !std::ranges::all_of(readers, readsSameInput))
    return kChangedInPlace;
  if (readers.size() < uses.size()) return Declined{"other ops than linear layers read it too"};
  if (readers.size() > kMaxReadersOfNorm) return Declined{"more than three linear layers read it"};
  return readers;
}

// So that a norm does not run just for its shape.
void forwardShape(const NormOp& norm, NativeGraph& graph) {
  if (!graph.isNeverWritten(norm.output()) || !graph.isNeverWritten(norm.input)) return;
  for (const Use& use : std::vector(norm.output()->uses())) {
    if (hasRule(use.user, Rule::Metadata)) use.user->replaceInput(use.offset, norm.input);
  }
}

}  // namespace

void fuseNormIntoLinear(NativeGraph& graph) {
  for (NormOp* norm : graph.ops<NormOp>()) {
    forwardShape(*norm, graph);
    Node* reader = norm->node;
    for (const Use& use : norm->output()->uses()) {
      if (graph.opAt<LinearOp>(use.user)) reader = use.user;
    }
    const auto readers = graph.accept(matchLinearReaders(*norm, graph), reader, "norm");
    for (LinearOp* linear : readers.value_or(std::vector<LinearOp*>())) {
      linear->input = norm->input;
      linear->prologue = norm->norm;
      std::ranges::copy(std::exchange(norm->fusedLayers, {}), std::back_inserter(linear->fusedLayers));
    }
  }
}

}  // namespace jitquant::native
