#include "quant/pairs.h"

#include "ops/table.h"

namespace jitquant {
namespace {

Value* namedAfter(Value* source, const char* suffix, Value* value) {
  return value->setDebugName(source->debugName() + suffix);
}

// The quantized tensor whose qparams a quantize node copies for an op that stays in its range.
Value* inheritedFrom(Node* quantize) {
  Node* scale = quantize->input(1)->node();
  const bool inherits = is(scale, "aten::q_scale") && !hasRule(quantize->input(0)->node(), Rule::Scalar);
  return inherits ? scale->input() : nullptr;
}

}  // namespace

QParamValues uint8QParams(Builder& builder, const UInt8QParams& qparams) {
  return {builder.constant(qparams.scale), builder.constant(qparams.zeroPoint), nullptr,
          builder.constant(at::kQUInt8)};
}

QParamValues qparamsOfTensor(Builder& builder, Value* quantized) {
  return {builder.call("aten::q_scale", {quantized}, c10::FloatType::get()),
          builder.call("aten::q_zero_point", {quantized}, c10::IntType::get()), nullptr,
          builder.call("prim::dtype", {quantized}, c10::IntType::get())};
}

QParamValues qparamsFromCall(Builder& builder, Value* module, const std::string& method,
                             const std::vector<Operand>& arguments) {
  Value* both = builder.callMethod(module, method, arguments);
  Node* parts = builder.node("prim::TupleUnpack", {both}, both->type()->containedTypes().vec());
  return {parts->output(0), parts->output(1)};
}

QParamValues qparamsOfQuantize(Node* quantize) {
  return {quantize->input(1), quantize->input(2), argument(quantize, "axis"), quantize->inputs().back()};
}

Value* insertQuantize(Builder& builder, Value* value, const QParamValues& qparams) {
  const auto& [scale, zeroPoint, axis, dtype] = qparams;
  return namedAfter(value, ".quant",
                    axis ? builder.call("aten::quantize_per_channel", {value, scale, zeroPoint, axis, dtype})
                         : builder.call("aten::quantize_per_tensor", {value, scale, zeroPoint, dtype}));
}

Value* insertDequantize(Builder& builder, Value* quantized) {
  return namedAfter(quantized, ".dequant",
                    builder.call("aten::dequantize", {quantized}, c10::unshapedType(quantized->type())));
}

Value* insertPair(Builder& builder, Value* value, const QParamValues& qparams) {
  return namedAfter(value, ".dequant",
                    builder.call("aten::dequantize", {insertQuantize(builder, value, qparams)}));
}

Value* insertTriple(Builder& builder, Value* value, Value* reduceRange, Value* dtype) {
  Node* choice = builder.node("aten::_choose_qparams_per_tensor", {value, reduceRange},
                              {c10::FloatType::get(), c10::IntType::get()});
  return insertPair(builder, value, {choice->output(0), choice->output(1), nullptr, dtype});
}

void dequantizeEachUse(Value* quantized, const std::vector<Use>& uses) {
  for (const Use& use : uses) {
    Builder builder = Builder::before(use.user);
    use.user->replaceInput(use.offset, insertDequantize(builder, quantized));
  }
}

bool isQuantize(const Node* node) {
  return isAnyOf(node, {"aten::quantize_per_tensor", "aten::quantize_per_channel"});
}

Value* dequantizedFrom(Value* value) {
  return is(value->node(), "aten::dequantize") ? value->node()->input() : nullptr;
}

Node* pairQuantize(Value* value) {
  Value* quantized = dequantizedFrom(value);
  return quantized && isQuantize(quantized->node()) ? quantized->node() : nullptr;
}

Node* tripleChoice(Value* value) {
  Node* quantize = pairQuantize(value);
  Node* choice = quantize ? quantize->input(1)->node() : nullptr;
  const bool matches = choice && is(choice, "aten::_choose_qparams_per_tensor") &&
                       choice->input(0) == quantize->input(0) && quantize->input(2)->node() == choice;
  return matches ? choice : nullptr;
}

void removeUnusedPair(Value* value) {
  for (Node* node : {value->node(), pairQuantize(value), tripleChoice(value)}) {
    if (node) removeIfUnused(node);
  }
}

Node* qparamsOrigin(Value* quantized) {
  while (true) {
    Node* node = quantized->node();
    if (isQuantize(node)) {
      quantized = inheritedFrom(node);
      if (!quantized) return node;
    } else if (node->kind() == prim::ListConstruct || (hasRule(node, Rule::Exact) && is(node, "aten::add"))) {
      std::set<Node*> origins;
      for (Value* part : node->inputs()) {
        if (part->node()->kind() != prim::ListConstruct || !part->node()->inputs().empty())
          origins.insert(qparamsOrigin(part));
      }
      return origins.size() == 1 ? *origins.begin() : nullptr;
    } else if (hasRule(node, Rule::Exact)) {
      quantized = node->input(0);
    } else {
      return nullptr;
    }
  }
}

std::optional<UInt8QParams> knownQParams(Value* quantized, StaticValues& statics) {
  Node* origin = qparamsOrigin(quantized);
  const auto scale = origin ? statics.number(origin->input(1)) : std::nullopt;
  const auto zeroPoint = scale ? statics.number(origin->input(2)) : std::nullopt;
  return zeroPoint ? std::optional(UInt8QParams{*scale, static_cast<int64_t>(*zeroPoint)}) : std::nullopt;
}

}  // namespace jitquant
