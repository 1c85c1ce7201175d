#include "transforms/speed/attention_pattern.h"

#include "ops/table.h"

namespace jitquant {
namespace {

bool isMatmul(Node* node) {
  return isAnyOf(node, {"aten::matmul", "aten::bmm"}) && node->inputs().size() == 2;
}

Symbol lengthMark() {
  static const Symbol name = Symbol::attr("jitquant_attention_length");
  return name;
}

// Walks back from the weights to the scores.
class AttentionMatcher {
 public:
  AttentionMatcher(Node* last, StaticValues& statics, Shapes* shapes)
      : statics_(statics), shapes_(shapes), found_{{last}}, next_(last->input(0)) {}

  std::optional<AttentionPattern> match() {
    takeCastsAndRegroupings();
    Node* softmax = found_.softmax = next_->node();
    if (!is(softmax, "aten::softmax") || softmax->inputs().size() != 3 || !isFloat32(softmax->input(2)))
      return std::nullopt;
    found_.casts |= !softmax->input(2)->mustBeNone();
    take();
    takeCastsAndRegroupings();
    if (Node* node = next_->node(); functionalName(node) == "aten::masked_fill" && number(node->input(2))) {
      found_.fill = number(node->input(2));
      found_.maskStep = take();
      found_.mask = node->input(1);
    }
    while (!isMatmul(next_->node())) {
      if (isScaling(next_->node(), statics_, shapes_)) {
        found_.scalings.push_back(take());
      } else if (isReshape(next_->node())) {
        found_.regroupings.push_back(take());
      } else if (!takeSum(next_->node())) {
        return std::nullopt;
      }
    }
    Value* scores = take()->output();
    for (Node* step : found_.regroupings) {
      if (!hasSameMatrix(step->output(), step->input(0)) && !hasSameMatrix(step->output(), scores))
        found_.obstacle = "a reshape of its scores is not known to keep their rows and columns";
    }
    return found_;
  }

 private:
  // Goes on at this input of the node that made the next value.
  Node* take(size_t input = 0) {
    Node* node = next_->node();
    const auto readsValues = [&](const Use& use) { return !shapes_ || !hasRule(use.user, Rule::Metadata); };
    if (std::ranges::count_if(next_->uses(), readsValues) > 1)
      found_.obstacle = "other code reads its scores or its weights";
    if (node->owningBlock() != found_.steps[0]->owningBlock())
      found_.obstacle = "its steps are not all in one branch or loop";
    next_ = node->input(input);
    return found_.steps.emplace_back(node);
  }

  void takeCastsAndRegroupings() {
    for (Node* node; isCastToFloat32(node = next_->node()) || isReshape(node); take())
      isReshape(node) ? found_.regroupings.push_back(node) : void(found_.casts = true);
  }

  bool isReshape(Node* node) {
    return shapes_ && isAnyOf(node, {"aten::view", "aten::reshape"}) && shapes_->extentsOf(node->output());
  }

  bool hasSameMatrix(Value* first, Value* second) {
    return shapes_->rankOf(first) >= 2 && shapes_->sizeOf(first, -1) == shapes_->sizeOf(second, -1) &&
           shapes_->sizeOf(first, -2) == shapes_->sizeOf(second, -2);
  }

  std::optional<double> number(Value* value) {
    return statics_.isLate(value) ? std::nullopt : statics_.number(value);
  }

  bool isFloat32(Value* dtype) {
    return dtype->mustBeNone() || number(dtype) == static_cast<int>(at::kFloat);
  }

  bool isCastToFloat32(Node* node) {
    return is(node, "aten::to") && node->schema().overload_name() == "dtype" && isFloat32(node->input(1));
  }

  bool isSum(Node* node) {
    return functionalName(node) == "aten::add" && node->inputs().size() == 3 && isTensor(node->input(0)) &&
           isTensor(node->input(1)) && number(node->input(2)) == 1;
  }

  bool leadsToMatmul(Value* value, int steps = 8) {
    Node* node = value->node();
    if (isMatmul(node) || steps == 0) return steps > 0;
    if (isScaling(node, statics_, shapes_) || isReshape(node))
      return leadsToMatmul(node->input(0), steps - 1);
    return isSum(node) &&
           (leadsToMatmul(node->input(0), steps - 1) || leadsToMatmul(node->input(1), steps - 1));
  }

  // The last term before the softmax is the mask, and any other is a bias.
  bool takeSum(Node* node) {
    if (!isSum(node)) return false;
    const size_t scores = leadsToMatmul(node->input(0)) ? 0 : 1;
    Value* term = take(scores)->input(1 - scores);
    if (!found_.mask && found_.scalings.empty()) {
      found_.mask = term;
      found_.maskStep = node;
    } else {
      found_.biases.push_back({term, node, found_.scalings.size()});
    }
    return true;
  }

  StaticValues& statics_;
  Shapes* shapes_;
  AttentionPattern found_;
  Value* next_;
};

// The scalar as a float. A traced model computes its scale from a size with ops on tensors, each of which
// takes microseconds; those that nothing else reads become ops on numbers.
Value* insertFloat(Builder& builder, Value* scalar, StaticValues& statics) {
  if (const auto number = statics.isLate(scalar) ? std::nullopt : statics.number(scalar))
    return builder.constant(*number);
  const TypePtr type = c10::FloatType::get();
  if (*scalar->type() == *type) return scalar;
  Node* node = scalar->node();
  const auto operand = [&](size_t i) { return insertFloat(builder, node->input(i), statics); };
  const auto isPrivate = [&](Value* input) {
    return !isTensor(input) || statics.number(input) || soleUser(input);
  };
  if (isTensor(scalar) && std::ranges::all_of(node->inputs(), isPrivate)) {
    Value* dtype = is(node, "aten::to") ? argument(node, "dtype") : nullptr;
    if (isAnyOf(node, {"aten::detach", "prim::NumToTensor"}) ||
        (dtype && statics.number(dtype) == static_cast<int>(at::kFloat)))
      return operand(0);
    if (is(node, "aten::sqrt")) return builder.call("aten::sqrt", {operand(0)}, type);
    if (is(node, "aten::mul")) return builder.call("aten::mul", {operand(0), operand(1)}, type);
  }
  return builder.call("aten::Float", {scalar}, type);
}

}  // namespace

std::optional<AttentionPattern> matchAttention(Node* last, StaticValues& statics, Shapes* shapes) {
  return isMatmul(last) ? AttentionMatcher(last, statics, shapes).match() : std::nullopt;
}

bool isScaling(Node* node, StaticValues& statics, Shapes* shapes) {
  if (!isAnyOf(node, {"aten::mul", "aten::mul_", "aten::div", "aten::div_"}) || node->inputs().size() != 2 ||
      !isTensor(node->input(0)))
    return false;
  Value* factor = node->input(1);
  if (const auto number = statics.isLate(factor) ? std::nullopt : statics.number(factor))
    return std::isnormal(*number);
  return isTensor(factor) ? shapes && shapes->extentsOf(factor) == Extents()
                          : factor->type()->kind() == c10::TypeKind::FloatType;
}

Value* insertScale(Builder& builder, std::span<Node* const> scalings, StaticValues& statics) {
  Value* scale = builder.constant(1.0);
  for (Node* step : scalings) {
    scale = builder.call(functionalName(step), {scale, insertFloat(builder, step->input(1), statics)},
                         c10::FloatType::get());
  }
  return scale;
}

void markAttentionLength(Node* node, int64_t length) {
  node->i_(lengthMark(), length);
}

int64_t calibratedAttentionLength(const Node* node) {
  return node->hasAttribute(lengthMark()) ? node->i(lengthMark()) : 0;
}

}  // namespace jitquant
