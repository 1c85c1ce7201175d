// scaled_dot_product_attention, and attention that the model spells out, become attention ops.
#include "backend/native/passes/common.h"
#include "backend/native/passes/score_shapes.h"
#include "ops/table.h"

namespace jitquant::native {
namespace {

// From an operand of attention back to its projection, through views, RoPE, a norm and a KV cache.
constexpr int kMaxStepsToProjection = 16;
// The kernel uses int8 from this many queries and keys. It may only if calibration has reached that, since
// else no accuracy target has judged that path.
constexpr int64_t kMinInt8Length = 128;

struct FoundAttention {
  Value *query, *key, *value;
  Value* mask = nullptr;
  bool transposesKey = false;  // `key` is [..., width, keys]
  runtime::Masking masking = runtime::Masking::Fused;
  double fill = 0;
  Operand scale = IValue(), isCausal = false;
  int64_t queryHeadsPerKey = 1;
  std::optional<AttentionPattern> pattern = {};  // if it is spelled out
  std::vector<Node*> operandScalings = {};       // of the query and the key, which are not in the pattern
};

Match<FoundAttention> matchFusedAttention(Node* node, NativeGraph& graph) {
  const auto isGrouped = graph.number(argument(node, "enable_gqa"));
  if (!isGrouped) return kArgumentsVary;
  if (graph.number(argument(node, "dropout_p")) != 0) return Declined{"it applies dropout"};
  return FoundAttention{.query = node->input(0),
                        .key = node->input(1),
                        .value = node->input(2),
                        .mask = node->input(3),
                        .scale = argument(node, "scale"),
                        .isCausal = argument(node, "is_causal"),
                        .queryHeadsPerKey = isGrouped == 1 ? 0 : 1};
}

// Takes a scalar factor off an operand, as in (q * scale) @ k.
Value* withoutFactor(Value* operand, std::vector<Node*>& scalings, NativeGraph& graph) {
  Node* node = operand->node();
  if (!isScaling(node, graph.statics, &graph.shapes) || !soleUser(operand) ||
      !graph.isFloat32(node->input(0)) || !isMatrix(node->input(0), graph) ||
      !graph.isNeverWritten(operand) || !graph.isNeverWritten(node->input(0)) ||
      !graph.isNeverWritten(node->input(1)))
    return operand;
  scalings.push_back(node);
  return node->input(0);
}

Match<FoundAttention> matchSpelledAttention(Node* last, NativeGraph& graph) {
  const auto pattern = matchAttention(last, graph.statics, &graph.shapes);
  if (!pattern) return {};
  if (pattern->obstacle) return Declined{*pattern->obstacle};
  // bmm takes just three dimensions.
  const bool isBatched = is(pattern->steps.back(), "aten::bmm");
  const auto dim = graph.dimFromEnd(pattern->softmax->input(0), pattern->softmax->input(1));
  if (dim != -1 && !(is(last, "aten::bmm") && pattern->regroupings.empty() &&
                     graph.number(pattern->softmax->input(1)) == 2))
    return Declined{"its softmax is not known to be over the last dimension"};
  if (!(isBatched || (isMatrix(pattern->query(), graph) && isMatrix(pattern->transposedKey(), graph))) ||
      !(is(last, "aten::bmm") || isMatrix(pattern->value(), graph)))
    return Declined{"the ranks of its operands are not known"};
  FoundAttention found{.query = pattern->query(),
                       .key = pattern->transposedKey(),
                       .value = pattern->value(),
                       .mask = pattern->mask,
                       .masking = pattern->fill ? runtime::Masking::Fill : runtime::Masking::Add,
                       .fill = pattern->fill.value_or(0),
                       .pattern = pattern};
  found.query = withoutFactor(found.query, found.operandScalings, graph);
  found.key = withoutFactor(found.key, found.operandScalings, graph);
  // The op reads them all where the last step stands.
  std::vector<Value*> operands{found.query, found.key, found.mask};
  for (const AttentionPattern::Bias& bias : pattern->biases) operands.push_back(bias.tensor);
  Value* key = graph.isNeverWritten(found.key) ? untransposed(found.key, graph) : nullptr;
  found.transposesKey = !key || !graph.isNeverWritten(key);
  if (!found.transposesKey) found.key = withoutFactor(key, found.operandScalings, graph);
  for (Node* step : pattern->scalings) operands.push_back(step->input(1));
  const auto mayChange = [&](Value* operand) { return operand && !graph.isNeverWritten(operand); };
  if ((std::ranges::any_of(operands, mayChange) &&
       mayWriteAmong({pattern->steps.rbegin(), pattern->steps.rend()})) ||
      std::ranges::any_of(pattern->steps,
                          [&](Node* step) { return graph.aliasing.isPinned(step->output()); }))
    return kChangedInPlace;
  return found;
}

// The mask, the biases and the scale of attention that is spelled out.
void takeScoreTerms(AttentionOp& op, const FoundAttention& found, const ScoreShapes& scores, Builder& builder,
                    NativeGraph& graph) {
  const AttentionPattern& pattern = *found.pattern;
  // A model that casts its weights back works with float64 terms too.
  const auto asFloat32 = [&](Value* term) {
    return pattern.casts && !graph.isFloat32(term) ? builder.toDtype(term, at::kFloat) : term;
  };
  if (found.mask)
    op.mask =
        scores.regroupTerm(pattern.fill ? found.mask : asFloat32(found.mask), pattern.maskStep, builder);
  std::vector<Node*> scalings = pattern.scalings;
  std::ranges::copy(found.operandScalings, std::back_inserter(scalings));
  op.scale = insertScale(builder, scalings, graph.statics);
  for (const auto& [tensor, step, laterScalings] : pattern.biases) {
    Value* bias = asFloat32(tensor);
    if (laterScalings > 0)
      bias = builder.call(
          "aten::mul", {bias, insertScale(builder, std::span(scalings).first(laterScalings), graph.statics)});
    bias = scores.regroupTerm(bias, step, builder);
    if (!op.bias) {
      op.bias = bias;
    } else {
      op.secondBias = op.secondBias ? builder.call("aten::add", {op.secondBias.get(), bias, 1}) : bias;
    }
  }
}

// The mask of scaled_dot_product_attention may be a sum, as of a position bias and a mask for each window.
// The op adds both itself, so that their sum is never stored.
void splitSummedMask(AttentionOp& op, NativeGraph& graph) {
  Node* sum = op.mask->node();
  const auto isTerm = [&](Value* term) {
    return graph.isFloat32(term) && graph.isNeverWritten(term) && isMatrix(term, graph);
  };
  if (!is(sum, "aten::add") || sum->inputs().size() != 3 || graph.number(sum->input(2)) != 1 ||
      !soleUser(op.mask) || graph.statics.isStatic(op.mask) || !isTerm(sum->input(0)) ||
      !isTerm(sum->input(1)))
    return;
  op.bias = sum->input(0);
  op.mask = sum->input(1);
}

// Returns the op's result in the shape that the model expects.
Value* takeSpelledOperands(AttentionOp& op, const FoundAttention& found, NativeGraph& graph) {
  const std::vector<Node*>& steps = found.pattern->steps;
  const ScoreShapes scores(*found.pattern, found.query, found.key, found.transposesKey ? -1 : -2, graph);
  Builder builder = Builder::before(op.node), after = Builder::after(op.node);
  op.input = scores.regroupMatrices(op.input, steps.back(), builder);
  op.key = scores.regroupMatrices(op.key, steps.back(), builder);
  op.value = scores.regroupMatrices(op.value, steps.front(), builder);
  takeScoreTerms(op, found, scores, builder, graph);
  return scores.restore(op.output(), after);
}

Match<FoundAttention> matchAnyAttention(Node* last, NativeGraph& graph) {
  Match<FoundAttention> match = is(last, "aten::scaled_dot_product_attention")
                                    ? matchFusedAttention(last, graph)
                                    : matchSpelledAttention(last, graph);
  if (!match.found) return match;
  if (graph.needsGradient(last) || graph.statics.isStatic(last->output())) return {};
  if (!graph.isFloat32(match.found->query)) return kMayNotBeFloat32;
  if (graph.aliasing.isPinned(last->output())) return kChangedInPlace;
  if (graph.isLayoutObserved(last->output())) return kLayoutIsObserved;
  return match;
}

// The two GEMMs are quantized only if the layers before them are, so that the accuracy search has a say.
bool comesFromInt8Layer(Value* value, NativeGraph& graph) {
  for (int step = 0; step < kMaxStepsToProjection && !value->node()->inputs().empty(); ++step) {
    Node* node = value->node();
    const NativeOp* op = graph.opAt(node);
    if (op && op->layer) return op->layer->format().activations != ActivationMode::Float;
    if (hasRule(node, Rule::Weighted)) return false;
    value = op && op->input                       ? op->input.get()
            : node->kind() == prim::ListConstruct ? node->inputs().back()
                                                  : node->input(0);
  }
  return false;
}

}  // namespace

void raiseAttention(NativeGraph& graph) {
  for (Node* node : allNodes(graph.script)) {
    const auto found = graph.accept(matchAnyAttention(node, graph), node, "attention");
    if (!found) continue;
    AttentionOp& op = graph.insert<AttentionOp>(node);
    Builder builder = Builder::before(op.node);
    op.input = found->query;
    op.key = found->transposesKey ? builder.call("aten::transpose", {found->key, -2, -1}) : found->key;
    op.value = found->value;
    op.mask = found->mask;
    op.scale = materialize(found->scale, builder);
    op.masking = found->masking;
    op.fill = found->fill;
    op.isCausal = materialize(found->isCausal, builder);
    op.queryHeadsPerKey = found->queryHeadsPerKey;
    op.mayQuantize =
        calibratedAttentionLength(found->pattern ? found->pattern->softmax : node) >= kMinInt8Length &&
        comesFromInt8Layer(op.input, graph) && comesFromInt8Layer(op.key, graph) &&
        comesFromInt8Layer(op.value, graph);
    graph.replaceUses(node->output(), found->pattern ? takeSpelledOperands(op, *found, graph) : op.output());
    for (Node* step : found->pattern ? found->pattern->steps : std::vector{node}) {
      graph.creditLayer(step, op);
      graph.remove(step);
    }
    if (!found->pattern) splitSummedMask(op, graph);
  }
  graph.reportDeclines();  // later passes take the steps of declined attention one by one
}

}  // namespace jitquant::native
