#include "backend/torch/float_islands.h"

#include "backend/torch/layout.h"
#include "ir/marks.h"
#include "ops/table.h"
#include "ops/traits.h"

namespace jitquant {
namespace {

bool isInt8Conv2d(Node* node) {
  return isAnyOf(node, {"quantized::conv2d", "quantized::conv2d_relu"});
}

// The use that reads a 2-D convolution's weight as the file holds it: in float, or in int8 to be widened.
std::optional<Use> storedWeightOf(Node* node, StaticValues& statics) {
  if (!hasFamily(node, Family::Conv)) return std::nullopt;
  Use use(node, 1);
  while (!statics.isStatic(valueOf(use))) {
    Node* step = valueOf(use)->node();
    if (!isMarkedUnpacking(step) && !isAnyOf(step, {"aten::mul", "aten::sub"})) return std::nullopt;
    use = Use(step, 0);
  }
  if (use.user != node && !isMarkedUnpacking(use.user)) return std::nullopt;
  const auto weight = statics.isLate(valueOf(use)) ? std::nullopt : statics.tensor(valueOf(use));
  const bool isPlain = weight && weight->layout() == at::kStrided && weight->dim() == 4;
  return isPlain ? std::optional(use) : std::nullopt;
}

}  // namespace

void runFloatConvsChannelsLast(Program& program, StaticValues& statics) {
  std::vector<std::pair<Node*, Use>> convs;
  // A weight that other code reads as it came would be stored twice.
  std::unordered_set<size_t> readElsewhere;
  for (Method& method : program.methods) {
    const auto nodes = allNodes(*method.graph);
    const bool suits =
        std::ranges::any_of(nodes, isInt8Conv2d) && !codeSeesLayout(*method.graph, Aliasing(*method.graph));
    std::set<std::pair<Node*, size_t>> changing;
    for (Node* node : suits ? nodes : decltype(nodes)()) {
      if (const auto use = storedWeightOf(node, statics)) {
        convs.emplace_back(node, *use);
        changing.emplace(use->user, use->offset);
      }
    }
    for (Node* node : nodes) {
      const bool isFolded = !node->outputs().empty() && statics.isStatic(node->output(0));
      for (size_t i = 0; !isFolded && i < node->inputs().size(); ++i) {
        const auto identity = statics.identity(node->input(i));
        if (identity && !changing.contains({node, i})) readElsewhere.insert(*identity);
      }
    }
  }

  std::map<Graph*, std::unordered_set<Node*>> changed;
  for (const auto& [conv, use] : convs) {
    if (readElsewhere.contains(*statics.identity(valueOf(use)))) continue;
    // A copy, since `contiguous` would leave the strides of a 1x1 weight ambiguous.
    use.user->replaceInput(use.offset, Builder::before(use.user).call(
                                           "aten::clone", {valueOf(use), at::MemoryFormat::ChannelsLast}));
    changed[conv->owningGraph()].insert(conv);
  }
  // Views are protected already, since the graph has an int8 convolution.
  for (const auto& [graph, own] : changed)
    makeResultsContiguous(*graph, [&own](Node* node) { return own.contains(node); });
}

}  // namespace jitquant
