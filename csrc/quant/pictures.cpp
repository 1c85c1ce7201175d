#include "quant/pictures.h"

#include "ops/conv.h"
#include "ops/table.h"

namespace jitquant {
namespace {

constexpr int64_t kMaxPictureChannels = 4;

// Its result does not show the levels of its input.
bool hidesLevels(Node* node) {
  return hasRule(node, Rule::Weighted) || hasRule(node, Rule::Metadata) || hasRule(node, Rule::Like) ||
         functionalName(node).starts_with("aten::adaptive_avg_pool") ||
         isAnyOf(node, {"aten::mean", "aten::sum", "aten::matmul", "aten::bmm", "aten::argmax",
                        "aten::argmin", "aten::gt", "aten::ge", "aten::lt", "aten::le"});
}

}  // namespace

std::unordered_set<Node*> lastConvsOfPictures(Graph& graph, StaticValues& statics) {
  // Backwards from the result. Each value comes with how many of its channels a pixel shuffle makes into one.
  std::vector<std::pair<Value*, int64_t>> pending;
  std::unordered_set<Value*> seen;
  std::unordered_set<Node*> convs;
  bool readsFeatures = false;
  const auto follow = [&](Value* value, int64_t shuffled) {
    if (!statics.isStatic(value) && seen.insert(value).second) pending.emplace_back(value, shuffled);
  };
  follow(graph.outputs()[0], 1);
  while (!pending.empty()) {
    auto [value, shuffled] = pending.back();
    pending.pop_back();
    for (const Use& use : value->uses()) {
      if (use.offset == 0 && isAnyOf(use.user, {"aten::append", "aten::insert", "aten::_set_item"}))
        follow(use.user->inputs().back(), shuffled);
    }
    Node* node = value->node();
    if (const auto conv = convOf(node, statics)) {
      if (conv->outputChannels > kMaxPictureChannels * shuffled) continue;
      convs.insert(node);
      if (conv->inputChannels > kMaxPictureChannels) {
        readsFeatures = true;
      } else {
        follow(node->input(0), 1);
      }
    } else if (!hidesLevels(node)) {
      if (is(node, "aten::pixel_shuffle"))
        shuffled *= static_cast<int64_t>(std::pow(statics.number(node->input(1)).value_or(1), 2));
      for (Value* input : node->inputs()) follow(input, shuffled);
      for (Block* block : node->blocks()) {
        for (Value* result : block->outputs()) follow(result, shuffled);
      }
    }
  }
  return readsFeatures ? convs : std::unordered_set<Node*>();
}

}  // namespace jitquant
