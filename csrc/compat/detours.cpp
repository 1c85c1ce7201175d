#include "compat/detours.h"

#include "backend/torch/checks.h"
#include "backend/torch/onednn.h"
#include "ops/table.h"
#include "quant/pairs.h"
#include "quant/scalars.h"

namespace jitquant {
namespace {

// The quantize node that ends the pattern which finalize fuses, or null.
Node* quantizeOfResult(Node* conv) {
  Node* user = soleUser(conv->output());
  if (user && isAnyOf(user, {"aten::relu", "aten::relu_"})) user = soleUser(user->output());
  return user && is(user, "aten::quantize_per_tensor") ? user : nullptr;
}

// Gives the node another quantized tensor in place of the one that it reads through a dequantize.
void replaceOperand(Node* node, size_t offset, Value* quantized) {
  if (quantized != dequantizedFrom(node->input(offset))) dequantizeEachUse(quantized, {{node, offset}});
}

void insertDetours(Node* node, const Conv& conv, Node* quantize, at::QEngine engine, StaticValues& statics) {
  Value* input = dequantizedFrom(node->input(0));
  const OneDnnDetours detours(conv, input, {.engine = engine, .followsTorch = true}, statics);
  Builder builder = Builder::before(node);
  replaceOperand(node, 1, detours.weight(builder, dequantizedFrom(node->input(1))));
  for (const auto& [name, field] : {std::pair{"stride", &Conv::stride}, {"padding", &Conv::padding}}) {
    if (detours.packed().*field != conv.*field)
      node->replaceInput(*node->schema().argumentIndexWithName(name),
                         builder.constant(detours.packed().*field));
  }
  input = detours.prepare(builder, input);
  Value* isSmall = detours.isSmall(builder, input);
  if (!isSmall) return replaceOperand(node, 0, input);

  const auto enlarge = [&](Builder& arm) {
    requireFit(arm, input, detours.packed());
    return detours.enlarge(arm, input);
  };
  replaceOperand(node, 0, builder.select(isSmall, enlarge, [&](Builder&) { return input; }));
  Value* result = quantize->output();
  interpose(result, [&] {
    return Builder::after(quantize).select(
        isSmall, [&](Builder& arm) { return detours.crop(arm, result, input); },
        [&](Builder&) { return result; });
  });
}

}  // namespace

void avoidFaultyConvKernels(Graph& graph, at::QEngine engine, StaticValues& statics) {
  // Last first, so that each input still shows its zero point.
  for (const std::vector<Node*> nodes = allNodes(graph); Node* node : nodes | std::views::reverse) {
    if (!isAnyOf(node, {"aten::conv1d", "aten::conv2d", "aten::conv3d"})) continue;
    Node* quantize = quantizeOfResult(node);
    if (!quantize || !dequantizedFrom(node->input(0)) || !pairQuantize(node->input(1))) continue;
    if (const auto conv = convOf(node, statics)) {
      insertDetours(node, *conv, quantize, engine, statics);
    } else {  // Its geometry is known only at run time.
      Builder builder = Builder::before(node);
      replaceOperand(node, 1, withZeroPoint(builder, dequantizedFrom(node->input(1))));
    }
  }
  removeDeadCode(graph);
}

bool mustStayInPlace(Node* node, const Aliasing& aliasing) {
  const bool oneOfSeveral = node->owningBlock()->owningNode() &&
                            isAnyOf(node, {"aten::upsample_nearest2d", "aten::upsample_nearest3d"});
  if (oneOfSeveral) return true;
  for (Value* list : node->inputs().slice(1)) {
    if (list->node()->kind() != prim::ListConstruct || !aliasing.isPinned(list)) continue;
    for (const Use& use : list->uses()) {
      const auto precedes = [&](Value* input) { return input->node()->isBefore(use.user); };
      if (isInPlace(use.user) && std::ranges::all_of(node->inputs().slice(1), precedes)) return true;
    }
  }
  return false;
}

// add_scalar_relu skips the relu if the number is a tensor, and add_scalar_out cannot widen its range.
Node* avoidFaultyScalarKernels(Node* node, Value* quantized, StaticValues& statics) {
  if (!isScalarSum(node)) return node;
  const auto number = statics.number(node->input(1));
  Node* user = soleUser(node->output());
  if (number && isTensor(node->input(1)) && user && isAnyOf(user, {"aten::relu", "aten::relu_"})) {
    node->replaceInput(1, Builder::before(node).constant(*number));
  }
  const auto qparams = knownQParams(quantized, statics);
  const double shifted =
      qparams && number ? static_cast<double>(qparams->zeroPoint) - std::nearbyint(*number / qparams->scale)
                        : -1;
  return shifted >= 0 && shifted <= UInt8QParams::kQMax ? node : makeFunctional(node);
}

}  // namespace jitquant
