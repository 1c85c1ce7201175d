// The half of shape_rules.h that is about dtypes. A result that would take torch's default dtype stays
// unknown, since the user can change that.
#include "ops/guards.h"
#include "ops/shape_rules.h"
#include "ops/table.h"

namespace jitquant {
namespace {

using Dtype = std::optional<at::ScalarType>;

enum class DtypeRule {
  Unknown,
  First,      // that of the first operand
  Floating,   // the same if that is float32
  Second,     // that of the second operand
  Promoted,   // the widest of the operands'
  Quotient,   // the same if that is float32
  Bool,       // whatever the operands are
  Index,      // int64
  Requested,  // the argument `dtype`
};

DtypeRule dtypeRuleOf(Node* node) {
  static const auto table = [] {
    std::unordered_map<std::string, DtypeRule> rules;
    const auto rows = [&](DtypeRule rule, std::initializer_list<const char*> names) {
      for (const char* name : names) rules.emplace(name, rule);
    };
    // clang-format off
    rows(DtypeRule::First,
         {"amax", "amin", "batch_norm", "bitwise_not", "bmm", "channel_shuffle", "clone", "constant_pad_nd",
          "contiguous", "detach", "dropout", "expand", "expand_as", "feature_dropout", "flatten", "flip", "gather",
          "gelu", "glu", "group_norm", "hardswish", "index", "index_select", "instance_norm", "layer_norm",
          "leaky_relu", "mT", "masked_fill", "matmul", "mm", "narrow", "neg", "pad", "permute", "pixel_shuffle",
          "pixel_unshuffle", "prelu", "reflection_pad1d", "reflection_pad2d", "reflection_pad3d", "relu", "repeat",
          "repeat_interleave", "replication_pad1d", "replication_pad2d", "replication_pad3d", "reshape", "reshape_as",
          "rms_norm", "roll", "scaled_dot_product_attention", "select", "silu", "slice", "squeeze", "swapaxes", "t",
          "transpose", "tril", "triu", "unflatten", "unfold", "unsqueeze", "view", "view_as"});
    rows(DtypeRule::Floating,
         {"abs", "ceil", "celu", "cos", "cumsum", "elu", "erf", "exp", "expm1", "floor", "full_like", "hardshrink",
          "hardsigmoid", "hardtanh", "linalg_vector_norm", "log", "log1p", "log_sigmoid", "log_softmax", "logsumexp",
          "mean", "mish", "new_empty", "new_full", "new_ones", "new_zeros", "norm", "ones_like", "reciprocal", "relu6",
          "round", "rsqrt", "selu", "sigmoid", "sign", "sin", "softmax", "softplus", "sqrt", "square", "std", "sum",
          "tanh", "threshold", "var", "zeros_like"});
    rows(DtypeRule::Promoted,
         {"__and__", "__or__", "add", "addcmul", "cat", "clamp", "clamp_max", "clamp_min", "clip", "concat",
          "concatenate", "floor_divide", "max", "maximum", "min", "minimum", "mul", "pow", "remainder", "rsub", "stack",
          "sub", "where"});
    rows(DtypeRule::Quotient, {"addcdiv", "div", "lerp", "true_divide"});
    rows(DtypeRule::Bool, {"eq", "ge", "gt", "le", "logical_and", "logical_not", "logical_or", "lt", "ne"});
    rows(DtypeRule::Index, {"argmax", "argmin"});
    rows(DtypeRule::Requested, {"arange", "empty", "full", "ones", "to", "zeros"});
    rows(DtypeRule::Second, {"type_as"});
    // clang-format on
    return rules;
  }();
  const std::string name = plainOpName(node);
  if (name.empty() || node->inputs().empty()) return DtypeRule::Unknown;
  if (name == "view" && node->schema().overload_name().starts_with("dtype")) return DtypeRule::Unknown;
  if (const auto found = table.find(name); found != table.end()) return found->second;
  const bool resamples = name.find("_pool") != name.npos || name.find("upsample_") != name.npos;
  return resamples ? DtypeRule::Floating : DtypeRule::Unknown;
}

bool isWholeType(const Value* value) {
  return value->type()->kind() == c10::TypeKind::IntType || value->type()->kind() == c10::TypeKind::BoolType;
}

// Float32, int64 or bool. A number, and a tensor without dimensions, widen a tensor only to another kind.
Dtype promotedDtype(Node* node, Shapes& shapes) {
  c10::ArrayRef<Value*> operands = node->inputs().slice(is(node, "aten::where") ? 1 : 0);
  if (Node* list = node->input(0)->node(); node->input(0)->type()->kind() == c10::TypeKind::ListType) {
    if (list->kind() != prim::ListConstruct || !soleUser(list->output())) return std::nullopt;
    operands = list->inputs();
  }
  bool hasFloat32 = false, hasFloat32WithDims = false, hasOtherFloat = false, hasLong = false;
  bool hasNumber = false, hasFraction = false;
  for (Value* operand : operands) {
    if (operand->type()->kind() == c10::TypeKind::ComplexType) return std::nullopt;
    if (!c10::TensorType::get()->isSubtypeOf(*operand->type())) {
      hasNumber |= !operand->mustBeNone();
      hasFraction |= !operand->mustBeNone() && !isWholeType(operand);
      continue;
    }
    const Dtype dtype = shapes.dtypeOf(operand);
    const bool isScalar = shapes.rankOf(operand) == 0;
    if (!dtype || at::isComplexType(*dtype)) return std::nullopt;
    if (dtype == at::kFloat) {
      hasFloat32 = true;
      hasFloat32WithDims |= !isScalar;
    } else if (at::isFloatingType(*dtype)) {
      if (!isScalar || node->input(0)->type()->kind() == c10::TypeKind::ListType) return std::nullopt;
      hasOtherFloat = true;
    } else if (dtype != at::kBool) {
      hasLong = true;
      hasFraction |= dtype != at::kLong;  // another width, which is not followed
    }
  }
  if (hasFloat32) return !hasOtherFloat || hasFloat32WithDims ? Dtype(at::kFloat) : std::nullopt;
  if (hasOtherFloat || hasFraction || operands.empty()) return std::nullopt;
  return hasLong ? Dtype(at::kLong) : hasNumber ? std::nullopt : Dtype(at::kBool);
}

Dtype requestedDtype(Value* dtype, Shapes& shapes) {
  if (dtype->node()->kind() == prim::dtype) return shapes.dtypeOf(dtype->node()->input());
  const auto number = shapes.statics.isLate(dtype) ? std::nullopt : shapes.statics.number(dtype);
  return number ? Dtype(static_cast<at::ScalarType>(*number)) : std::nullopt;
}

}  // namespace

bool keepsDtype(Node* node) {
  return dtypeRuleOf(node) == DtypeRule::First && isTensor(node->input(0));
}

bool isFloat32Layer(Node* node, StaticValues& statics) {
  if (!hasRule(node, Rule::Weighted)) return false;
  const auto weights = weightUses(node);
  const auto weight = weights.empty() ? std::nullopt : statics.tensor(floatWeight(valueOf(weights[0])));
  return weight && weight->scalar_type() == at::kFloat;
}

std::optional<at::ScalarType> inferDtype(Node* node, Shapes& shapes) {
  if (isFloat32Layer(node, shapes.statics)) return at::kFloat;
  if (node->kind() == prim::NumToTensor)
    return node->input()->type()->kind() == c10::TypeKind::IntType ? Dtype(at::kLong) : std::nullopt;
  const DtypeRule rule = dtypeRuleOf(node);
  if (rule == DtypeRule::Unknown) return std::nullopt;
  if (isInPlace(node)) return shapes.dtypeOf(node->input(0));
  if (Value* dtype = argument(node, "dtype"); dtype && !dtype->mustBeNone())
    return requestedDtype(dtype, shapes);
  const auto onlyFloat32 = [](Dtype dtype) { return dtype == at::kFloat ? dtype : std::nullopt; };
  switch (rule) {
    case DtypeRule::First:
      return shapes.dtypeOf(node->input(0));
    case DtypeRule::Floating:
      return onlyFloat32(shapes.dtypeOf(node->input(0)));
    case DtypeRule::Second:
      return shapes.dtypeOf(node->input(1));
    case DtypeRule::Promoted:
      return promotedDtype(node, shapes);
    case DtypeRule::Quotient:
      return onlyFloat32(promotedDtype(node, shapes));
    case DtypeRule::Bool:
      return at::kBool;
    case DtypeRule::Index:
      return at::kLong;
    default:
      break;
  }
  if (is(node, "aten::to")) return shapes.dtypeOf(node->input(argument(node, "other") ? 1 : 0));
  const auto isWhole = [&](const char* name) {
    return !argument(node, name) || isWholeType(argument(node, name));
  };
  return is(node, "aten::arange") && isWhole("start") && isWhole("end") && isWhole("step") ? Dtype(at::kLong)
                                                                                           : std::nullopt;
}

}  // namespace jitquant
