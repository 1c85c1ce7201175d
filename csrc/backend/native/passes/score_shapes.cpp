#include "backend/native/passes/score_shapes.h"

#include "ops/table.h"

namespace jitquant::native {
namespace {

constexpr const char* kStandIn = R"(
def f(zero: Tensor, q: Tensor, k: Tensor, key_dim: int) -> Tensor:
    return zero.expand(torch._infer_size(q.size()[:-1] + [1], k.size()[:-2] + [1, k.size(key_dim)]))
)";

constexpr const char* kBroadcastStandIn = R"(
def f(scores: Tensor, term: Tensor) -> Tensor:
    sizes = torch._infer_size(scores.size(), term.size())
    return scores if sizes == scores.size() else scores.expand(sizes)
)";

constexpr const char* kRegroupMatrices = R"(
def f(x: Tensor, own: Tensor, wanted: Tensor) -> Tensor:
    whole = x if x.size()[:-2] == own.size()[:-2] else x.expand(own.size()[:-2] + [-1, -1])
    return whole.reshape(wanted.size()[:-2] + x.size()[-2:])
)";

std::vector<Use> sizeUses(Node* step) {
  std::vector<Use> uses = step->output()->uses();
  std::erase_if(uses, [](const Use& use) { return !hasRule(use.user, Rule::Metadata); });
  return uses;
}

}  // namespace

ScoreShapes::ScoreShapes(const AttentionPattern& pattern, Value* query, Value* key, int64_t keyDim,
                         NativeGraph& graph)
    : last_(pattern.steps.front()) {
  const auto steps = pattern.steps | std::views::drop(1) | std::views::reverse;
  if (pattern.regroupings.empty() &&
      std::ranges::all_of(steps, [](Node* step) { return sizeUses(step).empty(); }))
    return;
  std::unordered_map<Node*, Value*> terms{{pattern.maskStep, pattern.mask}};
  for (const AttentionPattern::Bias& bias : pattern.biases) terms[bias.step] = bias.tensor;

  Stage stage{};
  int64_t mostDims = 0;
  for (Node* step : steps) {
    Builder builder = Builder::before(step);
    if (!stage.standIn) {
      stage.standIn = builder.script(kStandIn, {at::zeros({}), query, key, keyDim});
      mostDims = graph.infoOf(step->output()).rank.value_or(0);
    } else if (terms.contains(step)) {
      stage.standIn = builder.script(kBroadcastStandIn, {stage.standIn, terms.at(step)});
    } else if (std::ranges::count(pattern.regroupings, step) > 0) {
      stage = {builder.call("aten::reshape", {stage.standIn, step->input(1)}), stage.regroupings + 1};
      if (const int64_t dims = *graph.infoOf(step->output()).rank; dims > mostDims)
        mostDims = dims, widest_ = stage;
    }
    if (stage.regroupings == widest_.regroupings) widest_ = stage;
    stages_[step] = stage;
    for (const Use& use : sizeUses(step)) use.user->replaceInput(use.offset, stage.standIn);
  }
  stages_[last_] = stage;
}

// Null if the step has the op's batch dimensions.
const ScoreShapes::Stage* ScoreShapes::otherStageOf(Node* step) const {
  const auto found = stages_.find(step);
  return found == stages_.end() || found->second.regroupings == widest_.regroupings ? nullptr
                                                                                    : &found->second;
}

Value* ScoreShapes::regroupMatrices(Value* matrices, Node* step, Builder& builder) const {
  const Stage* own = otherStageOf(step);
  return own ? builder.script(kRegroupMatrices, {matrices, own->standIn, widest_.standIn}) : matrices;
}

Value* ScoreShapes::regroupTerm(Value* term, Node* step, Builder& builder) const {
  const Stage* own = otherStageOf(step);
  if (!own) return term;
  return builder.call("aten::reshape_as",
                      {builder.call("aten::expand_as", {term, own->standIn}), widest_.standIn});
}

Value* ScoreShapes::restore(Value* result, Builder& builder) const {
  const Stage* own = otherStageOf(last_);
  return own ? builder.script(kRegroupMatrices, {result, widest_.standIn, own->standIn}) : result;
}

}  // namespace jitquant::native
