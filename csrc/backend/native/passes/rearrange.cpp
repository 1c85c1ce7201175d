// A chain of reshapes, permutations and rolls that copies becomes one op, which copies once. Such chains cut
// an image into windows or patches, and put it together again.
#include "backend/native/passes/common.h"
#include "ops/table.h"
#include "runtime/rearrangement.h"

namespace jitquant::native {
namespace {

using runtime::Rearrangement;

// With fewer dimensions, one permutation only moves heads or channels, which the layouts mostly make a view.
constexpr int64_t kMinDimsOfWindows = 5;

std::optional<Rearrangement> rearrangementOf(Node* node) {
  using enum Rearrangement;
  static const std::map<Symbol, Rearrangement> kKinds{{aten::view, Reshape},    {aten::reshape, Reshape},
                                                      {aten::permute, Permute}, {aten::transpose, Transpose},
                                                      {aten::flatten, Flatten}, {aten::unflatten, Unflatten},
                                                      {aten::roll, Roll}};
  const auto found = kKinds.find(node->kind());
  if (found == kKinds.end() || !node->maybeSchema() || node->schema().overload_name().starts_with("dtype"))
    return std::nullopt;
  return found->second;
}

// The ints among the node's arguments, with each list spread out. Empty if a list's length is not known.
std::optional<std::vector<Operand>> numbersOf(Node* node, NativeGraph& graph) {
  std::vector<Operand> numbers;
  std::vector<size_t> ends;
  for (Value* input : node->inputs().slice(1)) {
    if (input->type()->kind() == c10::TypeKind::IntType) {
      numbers.emplace_back(input);
    } else if (*input->type() != *c10::ListType::ofInts()) {
      return std::nullopt;
    } else if (const auto known = graph.statics.isLate(input) ? std::nullopt : graph.statics.ints(input)) {
      numbers.insert(numbers.end(), known->begin(), known->end());
    } else if (input->node()->kind() == prim::ListConstruct && graph.isNeverWritten(input)) {
      numbers.insert(numbers.end(), input->node()->inputs().begin(), input->node()->inputs().end());
    } else {
      return std::nullopt;
    }
    ends.push_back(numbers.size());
  }
  // Without a dimension for each shift, roll flattens its input.
  if (is(node, "aten::roll") && (ends[0] == 0 || ends[1] != 2 * ends[0])) return std::nullopt;
  return numbers;
}

bool isChainStep(Node* node, NativeGraph& graph) {
  const bool moves = is(node, "aten::contiguous") ? graph.number(node->input(1)) == 0
                                                  : rearrangementOf(node) && numbersOf(node, graph);
  return moves && graph.isNeverWritten(node->input(0)) && graph.isNeverWritten(node->output());
}

bool isPermutation(Node* step) {
  return isAnyOf(step, {"aten::permute", "aten::transpose"});
}

// The steps in program order.
Match<std::vector<Node*>> matchChain(Node* last, NativeGraph& graph) {
  if (!isChainStep(last, graph) || graph.statics.isStatic(last->output())) return {};
  // A linear layer copies rows whose features do not lie side by side.
  const auto isLinear = [&](const Use& use) { return graph.opAt<LinearOp>(use.user) != nullptr; };
  if (isPermutation(last) && !std::ranges::all_of(dataUses(last->output()), isLinear)) return {};
  std::vector<Node*> steps{last};
  for (Node* node; isChainStep(node = steps.back()->input(0)->node(), graph) && soleUser(node->output()) &&
                   node->owningBlock() == last->owningBlock();)
    steps.push_back(node);
  std::ranges::reverse(steps);
  int64_t merges = 0;
  bool pays = false;
  for (size_t i = 0; i < steps.size(); ++i) {
    const bool mayMerge = i > 0 && isPermutation(steps[i - 1]) && !isPermutation(steps[i]);
    pays |= is(steps[i], "aten::roll") ||
            (mayMerge && (++merges > 1 || graph.infoOf(steps[i]->input(0)).rank >= kMinDimsOfWindows));
  }
  pays |= isPermutation(last) && merges > 0 && is(last, "aten::transpose") &&
          graph.dimFromEnd(last->input(0), last->input(2)) == -1;
  Value* input = steps[0]->input(0);
  if (!pays || !graph.isFloat32(input) || graph.producerOf<AttentionOp>(input) ||
      graph.worksOnSmallTensors(last) || graph.needsGradient(last))
    return {};
  if (graph.isLayoutObserved(last->output())) return kLayoutIsObserved;
  return steps;
}

// Of the native ops that read the value, if all of them take it for an image with a batch; else 0.
int64_t spatialDimsOfReaders(Value* value, NativeGraph& graph) {
  const int64_t dims = graph.infoOf(value).rank.value_or(0) - 2;
  const auto readsImage = [&](const Use& use) {
    const auto* reader = graph.opAt<EpilogueOp>(use.user);
    return reader && reader->spatialDims == dims;
  };
  return dims > 0 && std::ranges::all_of(dataUses(value), readsImage) ? dims : 0;
}

void replaceChain(const std::vector<Node*>& steps, NativeGraph& graph) {
  Value* old = steps.back()->output();
  RearrangeOp& op = graph.insert<RearrangeOp>(steps.back());
  Builder builder = Builder::before(op.node);
  std::vector<Value*> code;
  const auto append = [&](Rearrangement kind, const std::vector<Operand>& numbers) {
    code.insert(code.end(),
                {builder.constant(static_cast<int64_t>(kind)), builder.constant(std::ssize(numbers))});
    for (const Operand& number : numbers) code.push_back(materialize(number, builder));
  };
  for (Node* step : steps) {
    if (const auto kind = rearrangementOf(step)) append(*kind, *numbersOf(step, graph));
  }
  Value* result = op.output();
  // An image is made in NHWC, and a view gives it its own order of dimensions.
  if (const int64_t dims = spatialDimsOfReaders(old, graph); dims > 0) {
    std::vector<Operand> toNhwc{0};
    std::vector<int64_t> back{0, dims + 1};
    for (int64_t dim = 1; dim <= dims; ++dim) toNhwc.emplace_back(dim + 1), back.push_back(dim);
    toNhwc.emplace_back(1);
    append(Rearrangement::Permute, toNhwc);
    result = Builder::after(op.node).call("aten::permute", {result, back});
  }
  op.input = steps[0]->input(0);
  op.steps = builder.list(c10::IntType::get(), code);
  graph.replaceUses(old, result);
  for (Node* step : steps | std::views::reverse) graph.remove(step);
}

}  // namespace

void raiseRearrangements(NativeGraph& graph) {
  const std::vector<Node*> nodes = allNodes(graph.script);
  // These keep their input's sizes, and need not run just for those.
  for (Node* node : nodes | std::views::reverse) {
    if (!isAnyOf(node, {"aten::roll", "aten::contiguous"}) || !isChainStep(node, graph)) continue;
    for (const Use& use : std::vector(node->output()->uses())) {
      if (hasRule(use.user, Rule::Metadata)) use.user->replaceInput(use.offset, node->input(0));
    }
  }
  std::unordered_set<Node*> gone;
  for (Node* last : nodes | std::views::reverse) {
    const auto steps =
        gone.contains(last) ? std::nullopt : graph.accept(matchChain(last, graph), last, "copy");
    if (!steps) continue;
    gone.insert(steps->begin(), steps->end());
    replaceChain(*steps, graph);
  }
}

}  // namespace jitquant::native
