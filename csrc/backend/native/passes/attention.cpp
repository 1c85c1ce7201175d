// scaled_dot_product_attention, and attention that the model spells out, become attention ops.
#include "backend/native/passes/common.h"
#include "ops/table.h"
#include "transforms/speed/attention_pattern.h"

namespace jitquant::native {
namespace {

// From an operand of attention back to its projection, through views, RoPE, a norm and a KV cache.
constexpr int kMaxStepsToProjection = 16;

struct FoundAttention {
  Value *query, *key, *value;
  Value* mask = nullptr;
  bool transposesKey = false;  // `key` is [..., width, keys]
  runtime::Masking masking = runtime::Masking::Fused;
  bool castsMask = false;  // the model casts its weights back, so it works with a float64 mask too
  double fill = 0;
  Operand scale = IValue(), isCausal = false;
  int64_t queryHeadsPerKey = 1;
  std::vector<Node*> earlierSteps = {};  // from the last back to the first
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

// matmul treats a vector otherwise.
bool isMatrix(Value* operand, NativeGraph& graph) {
  Node* node = operand->node();
  const auto dim = [&](size_t input) {
    return is(node, "aten::transpose") ? graph.number(node->input(input)) : std::nullopt;
  };
  return graph.infoOf(operand).rank >= 2 ||
         (dim(1) && dim(2) && (std::max(dim(1), dim(2)) >= 1 || std::min(dim(1), dim(2)) <= -2));
}

// What `value` is the transpose of, in its last two dimensions; else null.
Value* untransposed(Value* value, NativeGraph& graph) {
  Node* node = value->node();
  if (!is(node, "aten::transpose")) return nullptr;
  const auto first = graph.shapes.fromEnd(value, node->input(1)),
             second = graph.shapes.fromEnd(value, node->input(2));
  return first && second && *first + *second == -3 ? node->input(0) : nullptr;
}

Match<FoundAttention> matchSpelledAttention(Node* last, NativeGraph& graph) {
  const auto pattern = matchAttention(last, graph.statics);
  if (!pattern) return {};
  if (pattern->obstacle) return Declined{*pattern->obstacle};
  if (graph.shapes.fromEnd(pattern->softmax->input(0), pattern->softmax->input(1)) != -1)
    return Declined{"its softmax is not known to be over the last dimension"};
  for (Value* operand : {pattern->query(), pattern->transposedKey(), pattern->value()}) {
    if (!isMatrix(operand, graph)) return Declined{"the ranks of its operands are not known"};
  }
  if (pattern->mask && !pattern->fill && graph.number(pattern->mask))
    return Declined{"it adds a scalar to its scores"};
  double scale = 1;
  for (Node* step : pattern->scalings) {
    const auto factor = graph.number(step->input(1));
    if (!factor) return Declined{"its scale is computed at run time"};
    scale *= std::pow(*factor, functionalName(step) == "aten::mul" ? 1 : -1);
  }
  Value* key = untransposed(pattern->transposedKey(), graph);
  const FoundAttention found{.query = pattern->query(),
                             .key = key ? key : pattern->transposedKey(),
                             .value = pattern->value(),
                             .mask = pattern->mask,
                             .transposesKey = !key,
                             .masking = pattern->fill ? runtime::Masking::Fill : runtime::Masking::Add,
                             .castsMask = pattern->casts && pattern->mask && !pattern->fill &&
                                          !graph.shapes.isFloat32(pattern->mask),
                             .fill = pattern->fill.value_or(0),
                             .scale = scale,
                             .earlierSteps = {pattern->steps.begin() + 1, pattern->steps.end()}};
  // The op reads them all where the last step stands.
  for (Value* operand : {found.query, found.key, pattern->transposedKey(), found.mask}) {
    if (operand && !graph.isNeverWritten(operand)) return kChangedInPlace;
  }
  for (Node* step : found.earlierSteps) {
    if (graph.aliasing.isPinned(step->output())) return kChangedInPlace;
  }
  return found;
}

// reshape(expand(unsqueeze(x, 2), [b, h, n, s, d]), [b, h * n, s, d]) gives x and n.
std::pair<Value*, int64_t> unrepeated(Value* value, NativeGraph& graph) {
  Node* reshape = value->node();
  Node* expand = isAnyOf(reshape, {"aten::reshape", "aten::view"}) ? reshape->input(0)->node() : reshape;
  Node* unsqueeze = is(expand, "aten::expand") ? expand->input(0)->node() : expand;
  if (expand == reshape || unsqueeze == expand || !is(unsqueeze, "aten::unsqueeze")) return {value, 1};
  Value* source = unsqueeze->input(0);
  const auto own = graph.shapes.extentsOf(source), wide = graph.shapes.extentsOf(expand->output());
  if (!own || !wide || own->size() != 4 || wide->size() != 5 || (*wide)[2].number() < 1 ||
      graph.shapes.fromEnd(unsqueeze->output(), unsqueeze->input(1)) != -3 || !graph.isNeverWritten(source) ||
      !graph.isNeverWritten(value))
    return {value, 1};
  const auto& e = *own;
  const bool repeats = *wide == Extents{e[0], e[1], (*wide)[2], e[2], e[3]} &&
                       graph.shapes.extentsOf(value) == Extents{e[0], e[1] * (*wide)[2], e[2], e[3]};
  return repeats ? std::pair(source, (*wide)[2].factor) : std::pair(value, int64_t{1});
}

// Grouped-query attention: the kernel reads each key and value head for several query heads.
void shareRepeatedHeads(FoundAttention& found, NativeGraph& graph) {
  if (found.queryHeadsPerKey != 1 || found.transposesKey || graph.infoOf(found.query).rank < 3) return;
  const auto [key, repeats] = unrepeated(found.key, graph);
  const auto [value, valueRepeats] = unrepeated(found.value, graph);
  if (repeats != valueRepeats) return;
  found.key = key;
  found.value = value;
  found.queryHeadsPerKey = repeats;
}

Match<FoundAttention> matchAnyAttention(Node* last, NativeGraph& graph) {
  Match<FoundAttention> match = is(last, "aten::scaled_dot_product_attention")
                                    ? matchFusedAttention(last, graph)
                                    : matchSpelledAttention(last, graph);
  if (!match.found) return match;
  if (!graph.shapes.isFloat32(match.found->query)) return kMayNotBeFloat32;
  if (graph.aliasing.isPinned(last->output())) return kChangedInPlace;
  if (graph.isLayoutObserved(last->output())) return kLayoutIsObserved;
  shareRepeatedHeads(*match.found, graph);
  return match;
}

// The two GEMMs are quantized only if the layers before them are, so that the accuracy search has a say.
bool comesFromInt8Layer(Value* value, NativeGraph& graph) {
  for (int step = 0; step < kMaxStepsToProjection && !value->node()->inputs().empty(); ++step) {
    Node* node = value->node();
    const NativeOp* op = graph.opAt(node);
    if (op && op->layer) return op->layer->format().activations != ActivationMode::Float;
    if (hasRule(node, Rule::Weighted)) return false;
    value = op                                    ? op->input.get()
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
    op.mask = found->castsMask ? builder.toDtype(found->mask, at::kFloat) : found->mask;
    op.masking = found->masking;
    op.fill = found->fill;
    op.scale = materialize(found->scale, builder);
    op.isCausal = materialize(found->isCausal, builder);
    op.queryHeadsPerKey = found->queryHeadsPerKey;
    op.mayQuantize = comesFromInt8Layer(op.input, graph) && comesFromInt8Layer(op.key, graph) &&
                     comesFromInt8Layer(op.value, graph);
    graph.fuse(node, op);
    for (Node* step : found->earlierSteps) {
      graph.creditLayer(step, op);
      graph.remove(step);
    }
  }
}

}  // namespace jitquant::native
