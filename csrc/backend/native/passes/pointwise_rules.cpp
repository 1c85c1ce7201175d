#include "backend/native/passes/pointwise_rules.h"

#include <numbers>

namespace jitquant::native {
namespace {

using runtime::Opcode;

Term scalarLike(Term like, double value) {
  return {like.program, like.program->addScalar(static_cast<float>(value))};
}
Term instruct(Opcode opcode, Term a, Term b = {}, Term c = {}) {
  return {a.program, a.program->add(opcode, a.position, b.position, c.position)};
}
Term instruct(Opcode opcode, Term a, double b) {
  return instruct(opcode, a, scalarLike(a, b));
}

Term operator+(Term a, auto b) {
  return instruct(Opcode::Add, a, b);
}
Term operator-(Term a, auto b) {
  return instruct(Opcode::Subtract, a, b);
}
Term operator/(Term a, auto b) {
  return instruct(Opcode::Divide, a, b);
}
Term operator*(Term a, Term b) {
  return instruct(Opcode::Multiply, a, b);
}
Term operator*(Term a, double b) {
  return b == 1 ? a : a * scalarLike(a, b);
}

Term atLeast(Term x, auto low) {
  return instruct(Opcode::Maximum, x, low);
}
Term atMost(Term x, auto high) {
  return instruct(Opcode::Minimum, x, high);
}
Term inverse(Term x) {
  return scalarLike(x, 1) / x;
}
Term hardSigmoid(Term x) {
  return atMost(atLeast(x + 3.0, 0.0), 6.0) / 6.0;
}

Term elu(Term x, double negativeScale, double scale, double inputScale) {
  const Term negative = instruct(Opcode::Expm1, x * inputScale) * negativeScale;
  return instruct(Opcode::Where, instruct(Opcode::LessEqual, x, 0.0), negative, x * scale);
}

Term softplus(Term x, double beta, double threshold) {
  const Term scaled = x * beta, soft = instruct(Opcode::Log1p, instruct(Opcode::Exp, scaled));
  return instruct(Opcode::Where, instruct(Opcode::Less, scalarLike(x, threshold), scaled), x,
                  beta == 1 ? soft : soft / beta);
}

// torch has the same special cases.
Term raisedToPower(const RuleInputs& in) {
  const Term x = in[0];
  const auto exponent = in.graph.number(in.node->input(1));
  if (exponent == 2) return x * x;
  if (exponent == 3) return x * x * x;
  if (exponent == 0.5) return instruct(Opcode::Sqrt, x);
  if (exponent == -0.5) return inverse(instruct(Opcode::Sqrt, x));
  if (exponent == -1) return inverse(x);
  if (exponent == -2) return inverse(x * x);
  return instruct(Opcode::Power, x, in[1]);
}

Term clamped(const RuleInputs& in) {
  const Term x = in.isGiven(1) ? atLeast(in[0], in[1]) : in[0];
  return in.isGiven(2) ? atMost(x, in[2]) : x;
}

template <Opcode opcode>
Term unary(const RuleInputs& in) {
  return instruct(opcode, in[0]);
}

template <Opcode opcode, size_t first = 0>
Term binary(const RuleInputs& in) {
  const Term a = in[first];
  return instruct(opcode, a, in[1 - first]);
}

std::multimap<std::string, PointwiseRule> buildPointwiseRules() {
  using enum Opcode;
  using In = const RuleInputs&;
  constexpr double kSeluAlpha = 1.6732632423543772, kSeluScale = 1.0507009873554805;
  // clang-format off
  return {
      {"add", {"vvn", [](In in) { return in[0] + in[1] * in.number(2); }}},
      {"sub", {"vvn", [](In in) { return in[0] - in[1] * in.number(2); }}},
      {"rsub", {"vvn", [](In in) { return in[1] - in[0] * in.number(2); }}},
      {"mul", {"vv", binary<Multiply>}},
      {"div", {"vv", binary<Divide>}},
      {"true_divide", {"vv", binary<Divide>}},
      {"addcmul", {"vvvn", [](In in) { return in[0] + in[1] * in.number(3) * in[2]; }}},
      {"addcdiv", {"vvvn", [](In in) { return in[0] + in[1] * in.number(3) / in[2]; }}},
      {"pow", {"vv", raisedToPower}},
      {"square", {"v", [](In in) { return in[0] * in[0]; }}},
      {"reciprocal", {"v", [](In in) { return inverse(in[0]); }}},
      {"rsqrt", {"v", [](In in) { return inverse(instruct(Sqrt, in[0])); }}},
      {"neg", {"v", unary<Negate>}},    {"abs", {"v", unary<Abs>}},     {"sign", {"v", unary<Sign>}},
      {"floor", {"v", unary<Floor>}},   {"ceil", {"v", unary<Ceil>}},   {"round", {"v", unary<Round>}},
      {"trunc", {"v", unary<Trunc>}},   {"sqrt", {"v", unary<Sqrt>}},   {"exp", {"v", unary<Exp>}},
      {"expm1", {"v", unary<Expm1>}},   {"log", {"v", unary<Log>}},     {"log1p", {"v", unary<Log1p>}},
      {"sin", {"v", unary<Sin>}},       {"cos", {"v", unary<Cos>}},     {"tanh", {"v", unary<Tanh>}},
      {"erf", {"v", unary<Erf>}},       {"silu", {"v", unary<Silu>}},   {"sigmoid", {"v", unary<Sigmoid>}},
      {"log2", {"v", [](In in) { return instruct(Log, in[0]) / std::numbers::ln2; }}},
      {"log10", {"v", [](In in) { return instruct(Log, in[0]) / std::numbers::ln10; }}},

      {"minimum", {"vv", binary<Minimum>}},   {"maximum", {"vv", binary<Maximum>}},
      {"clamp_max", {"vv", binary<Minimum>}}, {"clamp_min", {"vv", binary<Maximum>}},
      {"clamp", {"voo", clamped}},            {"clip", {"voo", clamped}},
      {"hardtanh", {"vnn", clamped}},
      {"relu", {"v", [](In in) { return atLeast(in[0], 0.0); }}},
      {"relu6", {"v", [](In in) { return atMost(atLeast(in[0], 0.0), 6.0); }}},
      {"leaky_relu", {"vn", binary<Prelu>}},
      {"_prelu_kernel", {"vv", binary<Prelu>}},
      {"hardsigmoid", {"v", [](In in) { return hardSigmoid(in[0]); }}},
      {"hardswish", {"v", [](In in) { return in[0] * hardSigmoid(in[0]); }}},
      {"gelu", {"vs", [](In in) {
        return instruct(in.graph.statics.get(in.node->input(1))->toStringRef() == "tanh" ? GeluTanh : Gelu, in[0]); }}},
      {"elu", {"vnnn", [](In in) { return elu(in[0], in.number(1) * in.number(2), in.number(2), in.number(3)); }}},
      {"celu", {"vn", [](In in) { return elu(in[0], in.number(1), 1, 1 / in.number(1)); }}},
      {"selu", {"v", [](In in) { return elu(in[0], kSeluAlpha * kSeluScale, kSeluScale, 1); }}},
      {"softplus", {"vnn", [](In in) { return softplus(in[0], in.number(1), in.number(2)); }}},
      {"mish", {"v", [](In in) { return in[0] * instruct(Tanh, instruct(Log1p, instruct(Exp, in[0]))); }}},

      {"lt", {"vv", binary<Less>, true}},    {"le", {"vv", binary<LessEqual>, true}},
      {"gt", {"vv", binary<Less, 1>, true}}, {"ge", {"vv", binary<LessEqual, 1>, true}},
      {"eq", {"vv", binary<Equal>, true}},   {"ne", {"vv", binary<NotEqual>, true}},
      {"logical_not", {"b", [](In in) { return instruct(Equal, in[0], 0.0); }, true}},
      {"bitwise_not", {"b", [](In in) { return instruct(Equal, in[0], 0.0); }, true}},
      {"logical_and", {"bb", binary<Minimum>, true}}, {"__and__", {"bb", binary<Minimum>, true}},
      {"logical_or", {"bb", binary<Maximum>, true}},  {"__or__", {"bb", binary<Maximum>, true}},
      {"to", {"bf---", [](In in) { return in[0]; }}},
      {"where", {"cvv", [](In in) { return instruct(Where, in[0], in[1], in[2]); }}},
      {"masked_fill", {"vcv", [](In in) { return instruct(Where, in[1], in[2], in[0]); }}},
  };
  // clang-format on
}

}  // namespace

const PointwiseRule* pointwiseRuleOf(Node* node) {
  static const auto rules = buildPointwiseRules();
  if (!node->kind().is_aten() || node->outputs().size() != 1 || !isTensor(node->output())) return nullptr;
  const auto [begin, end] = rules.equal_range(functionalName(node).substr(std::strlen("aten::")));
  const auto found = std::find_if(
      begin, end, [&](const auto& entry) { return entry.second.signature.size() == node->inputs().size(); });
  return found != end && node->maybeSchema() && !argument(node, "out") ? &found->second : nullptr;
}

}  // namespace jitquant::native
