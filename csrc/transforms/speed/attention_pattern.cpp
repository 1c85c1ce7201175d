#include "transforms/speed/attention_pattern.h"

namespace jitquant {
namespace {

bool isMatmul(Node* node) {
  return isAnyOf(node, {"aten::matmul", "aten::bmm"}) && node->inputs().size() == 2;
}

// Walks back along first inputs.
class AttentionMatcher {
 public:
  AttentionMatcher(Node* last, StaticValues& statics) : statics_(statics), found_{{last}} {}

  std::optional<AttentionPattern> match() {
    while (isCastToFloat32(previous())) take();
    Node* softmax = found_.softmax = previous();
    if (!is(softmax, "aten::softmax") || softmax->inputs().size() != 3 || !isFloat32(softmax->input(2)))
      return std::nullopt;
    found_.casts = found_.steps.size() > 1 || !softmax->input(2)->mustBeNone();
    take();
    takeMask(previous());
    while (isScaling(previous())) found_.scalings.push_back(take());
    if (!isMatmul(previous())) return std::nullopt;
    take();
    return found_;
  }

 private:
  Node* previous() const { return found_.steps.back()->input(0)->node(); }

  Node* take() {
    if (!soleUser(found_.steps.back()->input(0)))
      found_.obstacle = "other code reads its scores or its weights";
    if (previous()->owningBlock() != found_.steps[0]->owningBlock())
      found_.obstacle = "its steps are not all in one branch or loop";
    return found_.steps.emplace_back(previous());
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

  bool isScaling(Node* node) {
    if (!isAnyOf(node, {"aten::mul", "aten::mul_", "aten::div", "aten::div_"}) || node->inputs().size() != 2)
      return false;
    const auto factor = number(node->input(1));
    return isTensor(node->input(0)) &&
           (factor ? std::isnormal(*factor) : node->input(1)->type()->kind() == c10::TypeKind::FloatType);
  }

  void takeMask(Node* node) {
    if (node->inputs().size() != 3 || !isTensor(node->input(1))) return;
    const std::string name = functionalName(node);
    const auto scalar = number(node->input(2));
    if (name == "aten::masked_fill" && scalar) {
      found_.fill = scalar;
    } else if (name != "aten::add" || scalar != 1) {
      return;
    }
    found_.mask = take()->input(1);
  }

  StaticValues& statics_;
  AttentionPattern found_;
};

}  // namespace

std::optional<AttentionPattern> matchAttention(Node* last, StaticValues& statics) {
  return isMatmul(last) ? AttentionMatcher(last, statics).match() : std::nullopt;
}

}  // namespace jitquant
